"""Evaluation is tested on the same table as scoring."""

from tests.ml.scoring.conftest import df

__all__ = ["df"]
