"""Writes a few rows in SkyRL's schema, to the Parquet file named on the command line."""

import sys

import pyarrow
import pyarrow.parquet

rows = [
    {
        "prompt": [
            {
                "role": "user",
                "content": f"A box holds {each} eggs. How many are in {boxes}? End with #### and the number.",
            }
        ],
        "env_class": "gsm8k_multi_turn",
        "reward_spec": {"method": "rule", "ground_truth": str(each * boxes)},
        "extra_info": {"max_turns": 2},
    }
    for each in (6, 10, 12)
    for boxes in (2, 3, 5)
]
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sys.argv[1])
