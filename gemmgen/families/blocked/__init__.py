from gemmgen.families.blocked.profile import MOST_USEFUL_ITEMS, Blocked

__all__ = ["MOST_USEFUL_ITEMS", "Blocked"]
