"""Pascal VOC: an XML file a picture, with the corners of its objects."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from data import DataError
from data.sources.metadata import MEDIA_SUFFIXES
from data.sources.paths import has_suffix, list_files
from data.sources.splits import folder_at, split_folders

from .boxes import Box, Labelled, box_questions, stated_size
from .item import Item, Options, bad_item, listed_splits, read_lines, stem_of

_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")


def voc_files(folder: Path, names: list[str], options: Options) -> list[str]:
    """The XML files of a folder, if they are VOC's."""
    found = [name for name in names if has_suffix(name, (".xml",))]
    for name in found[:50]:
        try:
            if _parse(folder / name, options).tag == "annotation":
                return found
        except ElementTree.ParseError:
            continue
    return []


def read_voc(folder: Path, annotations: list[str], options: Options) -> Iterator[Item]:
    root = options.media or folder
    media = [name for name in list_files(str(root), 1) if has_suffix(name, MEDIA_SUFFIXES)]
    by_stem: dict[str, list[str]] = {}
    for name in media:
        if Path(name).parent.name not in _MASK_FOLDERS:
            by_stem.setdefault(stem_of(name), []).append(name)
    if not by_stem:
        raise DataError(f"{root} holds Pascal VOC annotations but no images: give their folder with --media")
    lists = [path for path in folder.glob("**/ImageSets/Main/*.txt") if "_" not in path.stem]  # not a class's own
    listed = listed_splits(lists, options)
    level, splits = split_folders(annotations) or (0, {})
    pictures: list[Labelled | Item] = []
    for name in annotations:
        try:
            picture = _labelled(_parse(folder / name, options), name, root, by_stem)
        except (ElementTree.ParseError, ValueError) as error:
            pictures.append(bad_item(str(folder / name), str(error)))
            continue
        picture.split = splits.get(folder_at(name, level) or "") or listed.get(Path(name).stem)
        pictures.append(picture)
    unlabelled = {name for names in by_stem.values() for name in names} - {picture.name for picture in pictures}
    pictures += [bad_item(str(root / name), "it has no annotation") for name in sorted(unlabelled)]
    return box_questions(pictures, "Pascal VOC", options)


def _parse(path: Path, options: Options) -> ElementTree.Element:
    """Without `--encoding`, the file's own declaration counts."""
    return ElementTree.fromstring("".join(read_lines(path, options)) if options.encoding else path.read_bytes())


def _labelled(annotation: ElementTree.Element, name: str, root: Path, by_stem: dict[str, list[str]]) -> Labelled:
    if annotation.tag != "annotation":
        raise ValueError("it is not a Pascal VOC annotation")
    # People rename both files and leave `filename` as it was, so the XML's own name comes first.
    stated = (annotation.findtext("filename") or "").strip()
    matches = by_stem.get(Path(name).stem) or by_stem.get(stem_of(stated)) or []
    if not matches:
        raise ValueError(f"its picture {stated} is missing")

    def closeness(match: str) -> tuple[int, bool]:
        return len(set(Path(match).parent.parts) & set(Path(name).parent.parts)), Path(match).name == stated

    best = [match for match in matches if closeness(match) == max(map(closeness, matches))]
    if len(best) > 1:
        raise ValueError(f"it fits both {best[0]} and {best[1]}; --media chooses the folder")
    size = stated_size(annotation.findtext("size/width"), annotation.findtext("size/height"))
    return Labelled(best[0], root / best[0], [_box(item) for item in annotation.findall("object")], size)


def _box(item: ElementTree.Element) -> Box:
    label = (item.findtext("name") or "").strip()
    corners = [item.findtext(f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax")]
    if not label or not all(corners):
        raise ValueError("an object lacks its name, or a bndbox with xmin, ymin, xmax and ymax")
    return Box(label, tuple(float(str(corner)) for corner in corners))
