"""Train on a Fashion-MNIST table with tf.distribute.

    python examples/train_tf_distribute.py TABLE

To use several workers, start it on each, with TensorFlow's TF_CONFIG. Each reads only its own rows.
"""

import argparse

import tensorflow as tf

from ndspark.ml.tf import from_table

GLOBAL_BATCH_SIZE = 64


def train(strategy, table, epochs):
    def dataset_for_worker(context):
        return from_table(
            table,
            columns=["image", "label"],
            output_signature=(tf.TensorSpec((28, 28), tf.float32), tf.TensorSpec((), tf.int64)),
            batch_size=context.get_per_replica_batch_size(GLOBAL_BATCH_SIZE),
            shuffle=True,
            rank=context.input_pipeline_id,
            world_size=context.num_input_pipelines,
        )

    dataset = strategy.distribute_datasets_from_function(dataset_for_worker)
    with strategy.scope():
        weights = tf.Variable(tf.zeros((28 * 28, 10)), aggregation=tf.VariableAggregation.SUM)

    def step(images, labels):
        with tf.GradientTape() as tape:
            logits = tf.reshape(images / 127.5 - 1, (-1, 28 * 28)) @ weights
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_sum(losses) / GLOBAL_BATCH_SIZE
        weights.assign_sub(0.03 * tape.gradient(loss, weights))
        correct = tf.cast(tf.argmax(logits, 1) == labels, tf.int32)
        return tf.stack([tf.reduce_sum(correct), tf.size(correct)])

    @tf.function
    def distributed_step(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    for _ in range(epochs):  # Each pass over the dataset is the next epoch.
        correct, rows = sum(map(distributed_step, dataset)).numpy()
    print(f"accuracy in the last epoch: {correct / rows:.3f}, of {rows} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    train(tf.distribute.MultiWorkerMirroredStrategy(), options.table, options.epochs)


if __name__ == "__main__":
    main()
