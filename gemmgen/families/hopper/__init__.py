from gemmgen.families.hopper.profile import Hopper

__all__ = ["Hopper"]
