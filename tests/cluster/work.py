"""Small inputs for every job, and what the Python API does with them in a driver or a client."""

import importlib
import sys

import numpy as np
import onnx
from PIL import Image as PIL

CALLBACK = """
import numpy as np, onnxruntime
from beside_it import ROWS

def spread(model):
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": ROWS})
    return float(np.std(outputs[0]))
"""


def make_inputs(folder):
    """Write model.onnx, rows.npz, pictures/ and callback.py."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 8, 6, 6] x) => (float[N, 10] logits) {
            a = Conv<pads=[1, 1, 1, 1]>(x, wa)
            ra = Relu(a)
            b = Conv<pads=[1, 1, 1, 1]>(ra, wb)
            rb = Relu(b)
            c = Conv<strides=[2, 2]>(rb, wc)
            flat = Flatten(c)
            logits = MatMul(flat, wd)
        }""")
    shapes = {"wa": (16, 8, 3, 3), "wb": (16, 16, 3, 3), "wc": (16, 16, 3, 3), "wd": (64, 10)}
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.12, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    x = rng.normal(size=(600, 8, 6, 6)).astype("f4")
    np.savez(folder / "rows.npz", id=np.arange(600), x=x, label=np.arange(600) // 60)
    for n in range(6):
        (folder / "pictures" / f"class {n % 2}").mkdir(parents=True, exist_ok=True)
        PIL.new("L", (4, 3), n).save(folder / "pictures" / f"class {n % 2}" / f"{n}.png")
    (folder / "callback.py").write_text(CALLBACK)
    (folder / "beside_it.py").write_text("import numpy\nROWS = numpy.ones((2, 8, 6, 6), 'f4')")


def use_the_api(master, folder, table):
    """Touch each part of the Python API that runs on Spark, and return plain results."""
    from pyspark.sql import Row
    from pyspark.sql import functions as F

    import ndspark as nd
    from ndspark.compress import compress
    from ndspark.ml.inference import evaluate, predict

    spark = nd.session(master)
    rows = [Row(id=i, a=nd.array([i, 1]), box=nd.Box2d(0, 0, i, 2)) for i in range(3)]
    nd.write_table(spark.createDataFrame(rows), f"{table}-api")
    nd.write_table(spark.createDataFrame(rows[:1]), f"{table}-api", mode="append")
    doubled = F.udf(lambda a: a * 2, nd.NDArrayType())("a")
    typed = nd.read_table(spark, f"{table}-api").select("id", doubled, F.expr("area(box)"), "box")

    df, model = nd.read_table(spark, table), folder / "model.onnx"
    sys.path.insert(0, str(folder))
    callback = importlib.import_module("callback").spread
    scored = predict(df, model)
    found = nd.nearest(scored.where("id < 2"), scored, corpus_key="id", column="logits", k=3)
    return {
        "neighbours": sorted(found.select("id", "neighbours.key").collect()),
        "typed": sorted((i, a.tolist(), area, repr(box)) for i, a, area, box in typed.collect()),
        "logits": scored.where("id = 7").first().logits.tolist(),
        "metrics": evaluate(df, model, label="label"),
        "plan": plan(compress(model, keep=0.4, data=df, label="label").report),
        "callback": plan(
            compress(model, keep=0.9, eval_func=callback, only=["b"], spark=spark).report
        ),
    }


def plan(report):
    """Return what a compression decided and measured, timings aside."""
    layers = [(layer["method"], layer["ranks"], layer["sensitivity"]) for layer in report["layers"]]
    return layers, report["after"]["parameters"], report["after"]["accuracy"]
