"""Files with the schema of LoWRA-Bench."""

import pyarrow as pa
import pyarrow.parquet as pq
import torch

VIT = "google/vit-base-patch16-224"


def write_subset(folder, layers, alpha_type=int):
    """`layers` maps a component and a name to a weight. Returns each fine-tune's changes."""
    torch.manual_seed(0)
    rows, changes = [], [{} for _ in range(15)]

    def nested(matrix):
        offsets = torch.arange(0, matrix.numel() + 1, matrix.shape[1]).int().numpy()
        return pa.ListArray.from_arrays(
            [0, len(matrix)], pa.ListArray.from_arrays(offsets, matrix.flatten().numpy())
        )

    for number, ((component, name), weight) in enumerate(layers.items()):
        row = {"task_name": ["t"], "layer_model": [component], "layer_name": [name]}
        row |= {"pre_ft_name": [VIT], "pre_ft_weight": nested(weight.detach())}
        for i in range(15):
            rank, alpha = 2 + (i + number) % 3, alpha_type(4.5 + number % 2)
            a, b = torch.randn(rank, weight.shape[1]) / 20, torch.randn(len(weight), rank) / 20
            fields = {"name": [f"../run {i}"], "A_weight": nested(a), "B_weight": nested(b)}
            fields |= {"rank": [rank], "alpha": [alpha]}
            row |= {f"lora_{i}_{field}": value for field, value in fields.items()}
            changes[i][name] = (alpha / rank * b, a)
        rows.append(pa.table(row))
    folder.mkdir()
    for part in range(2):
        pq.write_table(pa.concat_tables(rows[part::2]), folder / f"train-0000{part}.parquet")
    return changes
