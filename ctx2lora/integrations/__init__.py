"""Plug-ins for vLLM and SGLang. Nothing here is public but the variable CTX2LORA_PLUGINS."""
