"""The settings of kto. Their defaults are TRL's."""

from remotetune.recipes.config.sections import Section, setting


class KtoConfig(Section):
    beta: float = setting(0.1, "higher stays closer to the reference", gt=0)
    desirable_weight: float = setting(1.0, "the weight of a good answer's loss", ge=0)
    undesirable_weight: float = setting(1.0, "the weight of a bad answer's loss", ge=0)
