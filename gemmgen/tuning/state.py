"""What the searches for all of one device's targets share."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen import GENERATOR_VERSION
from gemmgen.codegen.profile import Profile
from gemmgen.device.record import Device
from gemmgen.problem.shapes import Problem
from gemmgen.store.records import Trial, Winner
from gemmgen.store.writer import Writer
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.search import Storage
from gemmgen.tuning.targets import Progress, Target
from gemmgen.tuning.worker_pool import WorkerPool


@dataclass
class TuningState:
    device: Device
    budget: Budget
    pool: WorkerPool
    writer: Writer
    progress: Progress
    storage: Storage

    def __post_init__(self) -> None:
        self.catalogue_before = self.catalogue
        # By Target.kernels: unsplit profiles that did well, and that the driver has compiled.
        self.built_profiles: dict[Hashable, set[Profile]] = defaultdict(set)
        # For each problem that has a new winner: its time, and those of other families' profiles.
        self.final_times: dict[Problem, dict[Profile, float]] = {}

    @property
    def catalogue(self) -> Catalogue:
        return Catalogue.read(self.device, self.writer.path)

    def add_trial(self, target: Target, trial: Trial) -> None:
        self.writer.add_trial(self.device, target.problem, trial)
        self.progress.tried(target, trial)

    def put_winner(
        self,
        problem: Problem,
        profile: Profile,
        seconds: float | None = None,
        default_seconds: float | None = None,
        beaten: Collection[Profile] = (),
    ) -> Winner | None:
        """None if the database holds a measured winner that is not among `beaten`."""
        winner = Winner(
            device=self.device.identity,
            limits=self.device.limits,
            problem=problem,
            profile=profile,
            driver=self.device.driver,
            generator=GENERATOR_VERSION,
            seconds=seconds,
            default_seconds=default_seconds,
        )
        return winner if self.writer.put_winner(winner, beaten) else None
