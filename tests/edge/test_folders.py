import pytest
from PIL import Image

from fcil_edge.folders import class_folders, image_files
from fcil_proto.errors import InputError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def put(root, *names):
    """Write a real image under each name, so that only the name can keep it out."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / name, "PNG")


def listed(root):
    found = class_folders(root)
    pairs = zip(found.paths, found.labels, strict=True)
    return [(path.relative_to(root).as_posix(), label) for path, label in pairs]


def test_what_systems_leave_behind_is_neither_image_nor_class(root):
    put(root, "cat/a.png", "cat/.DS_Store", "cat/._a.png", "cat/Thumbs.db", "cat/.cache/b.png")
    put(root, "__MACOSX/cat/a.png", ".git/a.png", ".DS_Store", "cat/@eaDir/a.png")
    assert listed(root) == [("cat/a.png", "cat")]
    assert image_files(root) == [root / "cat/a.png"]
    assert class_folders(root).empty == class_folders(root).ignored == []


def test_classes_come_back_as_named(root):
    names = ["1", "10", "2", "007", "crème brûlée", "red fox", "猫", "кот", "v1.0"]
    put(root, *(f"{name}/a.png" for name in names))
    assert listed(root) == [(f"{name}/a.png", name) for name in sorted(names)]


def test_images_count_whatever_their_extension_and_other_files_are_reported(root):
    put(root, "cat/A.JPG", "cat/b", "cat/c.dat", "stray.png")
    (root / "cat/notes.txt").write_text("not an image")
    (root / "cat/damaged.jpg").write_text("kept, so that reading it says what is wrong")
    found = class_folders(root)
    assert [path.name for path in found.paths] == ["A.JPG", "b", "c.dat", "damaged.jpg"]
    assert found.ignored == [root / "cat/notes.txt", root / "stray.png"]


def test_an_empty_class_is_reported_and_shifts_nothing(root):
    put(root, "ant/a.png", "bee/.DS_Store", "cat/a.png")
    assert listed(root) == [("ant/a.png", "ant"), ("cat/a.png", "cat")]
    assert class_folders(root).empty == ["bee"]


def test_nested_folders_and_links_are_followed_without_looping(root, tmp_path):
    put(tmp_path, "data/cat/2024/may/a.png", "other/dogs/b.png", "other/c.png")
    (root / "dog").symlink_to(tmp_path / "other/dogs")
    (root / "cat/c.png").symlink_to(tmp_path / "other/c.png")
    for name, target in {"self": "self", "here": ".", "up": "..", "above": "../.."}.items():
        (root / "cat" / name).symlink_to(target)
    (root / "cat/again").symlink_to("2024")
    expected = [("cat/2024/may/a.png", "cat"), ("cat/c.png", "cat"), ("dog/b.png", "dog")]
    assert listed(root) == expected
    assert image_files(root) == [root / name for name, _ in expected]


def test_a_folder_given_by_name_may_be_hidden_and_a_file_stands_for_itself(root):
    put(root, ".photos/cat/a.png")
    assert listed(root / ".photos") == [("cat/a.png", "cat")]
    assert image_files(root / ".photos/cat/a.png") == [root / ".photos/cat/a.png"]


def test_a_wrong_folder_gets_the_remedy(root):
    with pytest.raises(InputError, match="does not exist"):
        image_files(root)
    with pytest.raises(InputError, match="FOLDER/CLASS/image"):
        class_folders(root)
    put(root, "a.png")
    with pytest.raises(InputError, match="no images in class folders"):
        class_folders(root)
    put(root, "two\nlines/a.png")
    with pytest.raises(InputError, match="Rename the folder"):
        class_folders(root)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat/a valid/cat/a test/cat/a", "splits .test, train, valid.* such as .*train"),
        ("Training/cat/a Testing/cat/a", "Give one split"),
        ("seg_train/cat/a seg_test/cat/a seg_pred/a", "Give one split"),
        ("train/cat/a train/dog/a samples/a", "Give one split"),
        ("train2017/a val2017/a", "Sort the images of .*train2017"),
        ("pets/cat/a pets/dog/a __MACOSX/pets/cat/a", "If those are the classes, give .*pets"),
        ("pets/cat/a pets/dog/a pets/preview", "If those are the classes, give .*pets"),
        ("pets/pets/cat/a", "If those are the classes, give .*pets"),
        ("images/cat/a images/dog/a index.csv", "If those are the classes, give .*images"),
        ("data/a data/b labels.json", "labels in labels.json are not read"),
        ("train/a labels.csv", "labels in labels.csv are not read"),
        ("upload/a upload/b export.csv", "labels in export.csv are not read"),
        ("Photos/a Inventory.XLSX", "labels in Inventory.XLSX are not read"),
        ("dataset/cat/a dataset/dog/a train/a", "If those are the classes, give .*dataset"),
        ("sorted/cat/a sorted/dog/a inbox/a todo/a", "If those are the classes, give .*sorted"),
        ("images/a masks/a", "folder of images, not a class"),
        ("_unlabeled/a", "no images in class folders"),
    ],
)
def test_folders_that_are_not_classes_are_refused(root, names, message):
    put(root, *names.split())
    with pytest.raises(InputError, match=message):
        class_folders(root)


@pytest.mark.parametrize(
    "names",
    [
        "train/a",
        "bus/a train/a labels.json",
        "invalid/a valid/a",
        "bus/may/a bus/june/a train/may/a train/june/a",
        "bullet_train/a covid_test/a cat/a dog/a eel/a",
        "data/a text/a",
        "cat/may/a cat/june/a dog/a eel/a fox/a",
        "cat/may/a dog/a",
        "n01/images/a",
    ],
)
def test_classes_may_have_the_names_of_such_folders(root, names):
    put(root, *names.split())
    expected = [name.split("/")[0] for name in sorted(names.split()) if "/" in name]
    assert class_folders(root).labels == expected


@pytest.mark.parametrize(
    "labels", ["shots/metadata.csv", "shots/a.txt", "shots/a.json", "boxes/a.txt", "marks/a.xml"]
)
def test_one_folder_with_labels_in_files_is_refused_until_they_are_moved(root, labels):
    put(root, "shots/a.png", "shots/b.png")
    (root / "README.txt").write_text("Some photos")
    (root / labels).parent.mkdir(exist_ok=True)
    (root / labels).write_text("a.png,cat")
    with pytest.raises(InputError, match=f"labels in {labels} are not read"):
        class_folders(root)
    (root / labels).rename(root.parent / "moved")
    assert class_folders(root).labels == ["shots", "shots"]


@pytest.mark.parametrize("name", ["_unlabeled", "Unlabelled", "no_label"])
def test_unlabelled_images_are_left_out_with_the_remedy(root, name):
    put(root, "cat/a.png", f"{name}/b.png")
    assert listed(root) == [("cat/a.png", "cat")]
    assert class_folders(root).ignored == [root / name / "b.png"]
    assert "move each into its class" in class_folders(root).notes()[0]
