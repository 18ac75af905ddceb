"""The progress bar."""

import sys
import time
from typing import Any

lazy from tqdm import tqdm

from .history import History

DEFAULT_DELAY_SECONDS = 1.0  # with progress=None, a shorter run shows no bar
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {unit} {n:.0f}/{total} [{elapsed}<{remaining}{postfix}]"


def should_show_progress(progress: bool | None) -> bool:
    """Return `progress` or, if it is None, whether the output is a terminal or a notebook."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return is_interactive if progress is None else progress


class ProgressBar:
    """A bar over `total` epochs, or another `unit`. `progress` is the argument of `fit`."""

    def __init__(self, progress: bool | None, total: int | None, unit: str = "epoch") -> None:
        self._is_enabled = should_show_progress(progress)
        self._display_time = time.perf_counter() + DEFAULT_DELAY_SECONDS * (progress is None)
        self._total, self._unit = total, unit
        self._bar: Any = None

    def update(self, position: float, history: History) -> None:
        """Show `position`, and the last losses in `history`."""
        if not self._is_enabled or time.perf_counter() < self._display_time:
            return
        if self._bar is None:
            self._bar = tqdm(
                total=self._total,
                initial=position,
                unit=self._unit,
                bar_format=_BAR_FORMAT if self._total else None,
                miniters=0,
            )
        losses = {"loss": history.train_loss, "val_loss": history.val_loss}
        self._bar.set_postfix(
            {name: values[-1] for name, values in losses.items() if values}, refresh=False
        )
        self._bar.n = position  # a sum of increments could round to more than the total
        self._bar.update(0)

    def close(self) -> None:
        """Finish the bar, if it was shown."""
        if self._bar is not None:
            self._bar.close()
