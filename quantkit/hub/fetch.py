"""Turn an hf:// address into a file or a folder in the hub's cache."""

import posixpath

from quantkit.core.events import detail, note
from quantkit.files.folders import contents_of
from quantkit.graph.load import ModelSource
from quantkit.hub.address import Address, address_of, refuse_bare_name
from quantkit.hub.selection import choose_companions, choose_models, unrecognised_files
from quantkit.recorder.identity import side_locations
from quantkit.report.figures import counted
from quantkit.workloads.bundle import HubModel


def fetched(model: ModelSource, has_recording: bool = False) -> ModelSource:
    """Download a model that is given as an address. Any other model is returned as it is."""
    address = address_of(model)
    if address:
        return fetch(address, has_recording)
    refuse_bare_name(model)
    return model


def fetch(address: Address, has_recording: bool = False) -> HubModel:
    """Download a repository's float ONNX files and what goes with them, or export them if it has none."""
    # These import huggingface-hub, which is optional and takes time.
    from quantkit.hub.optimum import exported
    from quantkit.hub.repository import open_repository

    repository = open_repository(address)
    detail(f"{address} is at commit {repository.commit}.")
    models = choose_models(address, repository.files, has_recording)
    if not models:
        folder = exported(repository)
        files = contents_of(folder)
        models = choose_models(address, files, has_recording=True)
        return HubModel(str(address), address.repository, folder, tuple(models), tuple(files))

    folder = repository.download(models)
    side_files = set()
    for model in models:
        for location in side_locations(folder / model):
            side_files.add(posixpath.normpath(posixpath.join(posixpath.dirname(model), location)))
    # A side file that the repository lacks is reported when the model is loaded.
    files = sorted({*models, *side_files.intersection(repository.files), *choose_companions(repository.files, models)})
    repository.download(files)
    if address.file:
        return HubModel(str(address), address.repository, folder / address.file)
    left = unrecognised_files(repository.files, files)
    if left:
        note(f"{address}: the download leaves out {counted(len(left), 'other file')}, such as {', '.join(left[:3])}.")
    return HubModel(str(address), address.repository, folder, tuple(models), tuple(files))
