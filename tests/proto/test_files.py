import os

from fcil_proto.files import private_folder


def test_a_new_folder_is_private_without_chmod_as_windows_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", lambda *arguments, **options: None)
    assert private_folder(tmp_path / "a" / "state").stat().st_mode & 0o777 == 0o700
