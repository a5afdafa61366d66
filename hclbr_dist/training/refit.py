"""Training briefly on newer pairs, and choosing how briefly."""

import math

from data_prep.dataset import TRAINING, VALIDATING, Dataset
from data_prep.options import ENOUGH_USERS
from hclbr_common.errors import Diverged
from hclbr_common.progress import Progress
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.heldout import HeldOut, Seen
from hclbr_dist.evaluation.windows import later_half
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.replica import Replica
from hclbr_dist.store.checkpoints import LoopState
from hclbr_dist.training.loop import RATE_CUT, STEPS_PER_ROUND, Validator
from hclbr_dist.training.stepper import Stepper

# The longest refit sees this share of the pairs that the best tables saw, and a whole pass if that is short.
REFIT_SHARE, SHORT_PASS_STEPS = 0.25, 500
# Of the longest.
SHARES_TRIED = (0, 0.25, 0.5, 1)


def longest_refit(state: LoopState, pair_count: int, per_step: int) -> int:
    short_pass = min(pair_count / per_step, SHORT_PASS_STEPS, state.best_step)
    return math.ceil(max(REFIT_SHARE * state.best_pairs_seen / per_step, short_pass))


def refit(stepper: Stepper, steps: range) -> None:
    """The rate is constant, so a longer refit passes through every shorter one."""
    assert stepper.config.learning_rate
    if not steps.start:
        stepper.replica.reset_optimiser()
    with Progress("Refit", len(steps), shown=stepper.group.is_leader and bool(steps)) as progress:
        for first in steps[::STEPS_PER_ROUND]:
            some = range(first, min(first + STEPS_PER_ROUND, steps.stop))
            losses = stepper.run(some, first * stepper.pairs_per_step, stepper.config.learning_rate * RATE_CUT)
            progress.advance(len(some))
            if not math.isfinite(losses["total"]):
                raise Diverged("The loss stopped being finite in the refit. Use refit=false in a new RUN.")


def try_lengths(
    dataset: Dataset, seen: list[Seen], replica: Replica, longest: int, config: Config, group: ProcessGroup
) -> dict[int, float]:
    """NDCG@20 on the later half of validation, after refits up to it. It is empty where that half is too small."""
    assert config.validation_users
    if not (halved := later_half(dataset, group)):
        return {}
    if (later := HeldOut.read(halved, VALIDATING, config.validation_users, group, seen)).scored < ENOUGH_USERS:
        return {}
    scores, done = {}, 0
    with Stepper(Shard.for_model(replica.model, halved, TRAINING, group), replica, config, group) as stepper:
        validate = Validator(stepper, later)
        for steps in sorted({math.ceil(share * longest) for share in SHARES_TRIED}):
            refit(stepper, range(done, done := steps))
            scores[steps] = validate()[metrics.DECIDING]
    return scores
