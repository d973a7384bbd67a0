"""What a batch prints: output paths on standard output, and a summary on standard error."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count

if TYPE_CHECKING:
    from eusr_tf.batch.planning import BatchPlan

log = logging.getLogger(__name__)


def print_output_path(path: Path) -> None:
    """Print `path`. The batch continues if the reader of standard output has exited."""
    with contextlib.suppress(BrokenPipeError):
        tqdm.write(str(path))
        sys.stdout.flush()


def log_summary(batch_plan: BatchPlan, written_count: int, failure_count: int) -> None:
    """Log how many inputs had each outcome, unless `batch_plan` had only one."""
    counts = {
        "upscaled": written_count,
        "already done": len(batch_plan.done),
        "already large enough": len(batch_plan.large_enough),
        "failed": failure_count,
    }
    if (total := sum(counts.values())) > 1:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
        log.info("%s: %s.", format_count(total, "file"), outcomes)


def raise_failures(failures: list[str]) -> None:
    """Raise one EusrError that lists `failures`, if there are any."""
    if len(failures) > 1:
        raise EusrError("\n  ".join([f"{len(failures)} files were not upscaled:", *failures]))
    if failures:
        raise EusrError(failures[0])
