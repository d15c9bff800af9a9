"""What the scripts of GraphDoc and LineNet check about the weights that they start from."""

from pathlib import Path
from typing import Any

from modeling.image_backbone import BackboneConfig, check_imagenet_file
from training.run import Run
from trainyard import run_folder
from trainyard.fingerprints import fingerprint_files


def check_backbone_weights(run: Run[Any], backbone: BackboneConfig | None, file: Path | None) -> None:
    """A run that has already trained from these weights may go on."""

    def check() -> None:
        resumes = run.options.resume_from_checkpoint or run_folder.holds_training(run.path)
        if backbone and file and not resumes:
            check_imagenet_file(backbone, file)

    run.on_main(check)


def fingerprint_frozen(run: Run[Any], files_by_option: dict[str, list[Path]]) -> dict[str, str]:
    if run.options.prepare_only or run.options.eval_only:
        return {}
    return run.on_main(lambda: {name: fingerprint_files(files) for name, files in files_by_option.items()})
