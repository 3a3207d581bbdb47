"""Names that say nothing about which job a log is of. Such a job is named after its folder."""

COMMON_NAMES = ("", "events", "log", "output", "metrics", "trainer_state", "train", "results")
