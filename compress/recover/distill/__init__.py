"""Knowledge distillation: train a compressed network to give the outputs of the original.

The original is the *teacher* and the compressed network is the *student*. Training changes only the
values of the student's constants, so its graph, size and speed stay as they are. It needs rows but
no labels. This is the only part of the compressor that needs torch.

1. **Check that the model can be trained** (`setup`). Both networks are ONNX graphs. `trainable`
   chooses the constants to train, and `torch_module` runs the nodes that their gradients pass
   through in torch, with the implementations in `operators`. `torch_check` refuses the model before
   any long work if an operator is missing there, or if torch and onnxruntime disagree.

2. **Run the teacher once** (`teaching`). It runs on onnxruntime, in tasks, and each task writes a
   Parquet file of its batches and the teacher's outputs (`teacher_outputs`). What is kept of those
   (`targets`) is the tensors that the score compares, and small projections of a few hidden states
   (`hidden_states`). If training will pass over the rows several times, the teacher also runs on
   shifted images or on texts with swapped tokens (`augmentation`). One set of files serves every
   student of a job, and training never runs the teacher again. Where it is safe, stored outputs
   serve for mirror images too (`mirroring`).

3. **Train each student** (`distiller`, `training`). The loss (`losses`) is the score that the
   compressor plans by, plus an error on the hidden states whose weight falls to zero. Those are
   compared where the student's positions correspond to the teacher's (`pairing`). The optimiser
   is SOAP (`optimiser`), and a few trial steps choose its learning rate. Training runs in this
   process for arrays (`backend`), and data-parallel on Spark's executors for a table
   (`process_group`, `sharded_optimiser`). It scores the held-out rows from time to time, and saves
   the latest and the best constants (`checkpoint`), so that a job which was killed can resume.

4. **Put the best constants back** into the student's graph. `stages/distil.py` then verifies that
   model on onnxruntime, and keeps it only if it is better than the untrained one.

For an int8 result, steps 3 and 4 run twice. The float model is trained first. It is then quantised,
and its integer weights are trained through the rounding, which is quantisation-aware training.
"""
