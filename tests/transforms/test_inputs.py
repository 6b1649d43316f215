import pytest

from scorebeam import RequestError
from scorebeam.transforms.formats.base import ReadOptions
from scorebeam.transforms.inputs import find_inputs, partition_columns


@pytest.fixture
def tree(tmp_path):
    for name in [
        "a.csv",
        "x/b.csv",
        "x/y/c.csv",
        "x/d.tsv",
        "x/_tmp/e.csv",
        "_k=1/f.csv",
        "[g].txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("id\n1\n")
    return tmp_path


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["*.csv"], "a"),
        (["*/*.csv"], "f b"),
        (["**/*.csv"], "f a b c"),
        (["x"], "b d c"),
        (["x/?"], "c"),
        (["[g].txt"], "[g]"),
        (["x/_tmp"], "e"),
        (["x", "x/b.csv", "x/../x"], "b d c"),
    ],
)
def test_paths_expand_as_in_a_shell_and_each_file_comes_once(tree, patterns, names):
    files = find_inputs([f"{tree}/{pattern}" for pattern in patterns], ReadOptions()).files
    assert [file.path.rpartition("/")[2].partition(".")[0] for file in files] == names.split()


def test_a_linked_file_is_read_once(tree):
    (tree / "latest.csv").symlink_to("a.csv")
    assert len(find_inputs([f"{tree}/*.csv"], ReadOptions()).files) == 1


def test_a_workbook_is_named_for_what_it_is(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04" + bytes(30))
    with pytest.raises(RequestError, match="save it as CSV"):
        find_inputs([tmp_path], ReadOptions())


def test_hive_folders_give_columns():
    path = "/data/day=2026-03-01/city=S%C3%A3o%20Paulo/tier=__HIVE_DEFAULT_PARTITION__/a=b.csv"
    assert partition_columns(path) == {"day": "2026-03-01", "city": "São Paulo", "tier": None}
