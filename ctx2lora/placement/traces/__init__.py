"""Reading and recording which experts tokens choose."""
