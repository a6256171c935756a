"""`fcil-edge features`: an extractor's features of some images, as a .npy file."""

import io
from argparse import Namespace

import numpy as np

from fcil_edge.cli.inputs import images_at, note
from fcil_edge.inference.extractor import Extractor
from fcil_proto.commands.display import track
from fcil_proto.errors import ImageError
from fcil_proto.files import write_atomically


def features(arguments: Namespace) -> None:
    paths = images_at(arguments.paths)
    count = min(len(paths), arguments.most or len(paths))
    chosen = [paths[index * len(paths) // count] for index in range(count)]
    extractor = Extractor(arguments.extractor, arguments.threads, arguments.provider)
    rows, failures = [], []
    for row in extractor.stream(track(chosen, "Features")):
        if isinstance(row, ImageError):
            failures.append(row)
            note(str(row))
        else:
            rows.append(row)
    if failures:
        raise ImageError(f"{len(failures)} images cannot be read. Mend or remove them.")
    content = io.BytesIO()
    np.save(content, np.array(rows))
    write_atomically(arguments.output, content.getvalue(), private=True)
    print(f"Wrote the features of {count} images to {arguments.output}.")
