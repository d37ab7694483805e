"""One class for each row, such as a review's sentiment or the animal in a photo."""

from ndspark.ml.tasks.base import Task


class SingleLabelClassification(Task):
    """The output has a score for each class, and the answer is the class with the highest.

    A model may also give the class itself, or a single score for class 1 out of two.
    """

    name = "classify"
    takes_text_pairs = True
    transformers_heads = ("FOR_SEQUENCE_CLASSIFICATION", "FOR_IMAGE_CLASSIFICATION")
    answers_each_row = True
