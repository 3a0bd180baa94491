from apufleet_agent.telemetry.processes import ProcessStat, read_process_stat


def test_each_field_is_read_by_its_number_whatever_the_name(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/stat").write_text(f"7 (a) b) Z {' '.join(map(str, range(4, 53)))}\n")
    expected = ProcessStat(True, False, 4, 5, 14 + 15, 16 + 17, 20, 22, (48, 49), (50, 51))
    assert read_process_stat(7, str(tmp_path)) == expected
    (tmp_path / "7/stat").write_text("7 (a) S 1 2")
    assert read_process_stat(7, str(tmp_path)) is read_process_stat(8, str(tmp_path)) is None
