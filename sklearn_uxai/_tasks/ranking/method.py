"""The method of `StableRanker`: its criterion, and the procedure that verifies it."""

from dataclasses import dataclass, replace

from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.background_sampling import subsample_retrained_members
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._statistics.ranks import RankingCriterion
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._tasks.ranking.procedure import RankingProcedure
from sklearn_uxai._tasks.ranking.rankshap import RankShap
from sklearn_uxai._tasks.ranking.sampling import AnalysisSchedule
from sklearn_uxai._tasks.ranking.sequential import SequentialProcedure
from sklearn_uxai._tasks.ranking.slime import SLime
from sklearn_uxai.explainers._base import Requirements


@dataclass(frozen=True)
class RankingMethod:
    """The ranker's parameters, as validated by `fit`. The field names are keys in pickles."""

    name: str
    criterion: RankingCriterion
    max_evaluations: int
    over: str

    @property
    def requirements(self) -> Requirements:
        return Requirements(uses_training_means=self.name == "sequential")

    def prepare_solver(self, game: Game, design: ResamplingDesign) -> RankingProcedure:
        if self.name == "rankshap":
            return RankShap(game, self.criterion, self.max_evaluations)
        if self.name == "slime":
            return SLime(game, self.criterion, self.max_evaluations)
        over = design.resolve_scope(self.over)
        plan = replace(
            plan_backends(game, Purpose.RANKING),
            background_variance_fraction=game.background.variance.selection_fraction or 0.0,
        )
        schedule = AnalysisSchedule(
            game, subsample_retrained_members(plan, game), self.max_evaluations
        )
        return SequentialProcedure(schedule, self.criterion, design, over)
