"""`keras-compnet evaluate`."""

from argparse import Namespace

from keras_compnet.evaluation import evaluate
from keras_compnet.occlusion.generator import generator_of

from . import inputs
from .outputs import check_writable, replacing


def run(arguments: Namespace) -> str:
    source = inputs.locate_data(arguments.data, "test")
    occluders = arguments.occluders and generator_of(arguments.occluders)
    model = inputs.load_compnet(arguments.model)
    if arguments.html:
        check_writable("--html", arguments.html, ".html", ".htm")
    options = {"image_size": model.image_shape[:2], "keep_aspect": model.settings.keep_aspect}
    images = inputs.load_data(source, class_names=model.class_names, skip_broken=arguments.skip_broken, **options).all
    print(f"Evaluating on {source}")
    seed, verbose = arguments.seed, 0 if arguments.quiet else "auto"
    report = evaluate(model, images, occluders=occluders, max_images=arguments.max_images, seed=seed, verbose=verbose)
    if arguments.html:
        from .html_report import page

        with replacing(arguments.html) as partial:
            text = page(f"{arguments.model.name} on {source}", model, report, images, occluders, seed)
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        print(f"Saved {arguments.html}")
    return {"table": report.__str__, "csv": report.to_csv, "json": report.to_json}[arguments.format]().rstrip("\n")
