"""A synthetic table whose targets are known functions of its inputs."""

import numpy as np
import pandas as pd


def make_houses(row_count=150, seed=0):
    """`valor` is linear in `área` and `cidade`, plus noise. `porte` is a threshold on `área`."""
    rng = np.random.default_rng(seed)
    area = rng.uniform(500, 3000, row_count).round(1)
    city = rng.choice(["São Paulo", "Belém", "Maceió"], row_count)
    return pd.DataFrame(
        {
            "id": np.arange(row_count) + 1,
            "área": area,
            "cidade": city,
            "data": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(rng.integers(0, 60, row_count), "D"),
            "valor": (100 * area + 5e4 * (city == "Belém") + rng.normal(0, 1e3, row_count)).round(),
            "porte": np.where(area > 1750, "grande", "média"),
        }
    )


def write_csv(frame, path, brazilian=False):
    csv_options = {"sep": ";", "decimal": ",", "encoding": "cp1252", "date_format": "%d/%m/%Y"}
    frame.to_csv(path, index=False, **(csv_options if brazilian else {}))
    return path
