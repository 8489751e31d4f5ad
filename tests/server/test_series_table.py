from demur.server.series_table import Series, SeriesTable, create_table_file

COUNTER = Series("counter", "seen", "Things seen.", "seen_total", (("kind", 'a "b"\né'),))
GAUGE = Series("gauge", "workers", "Workers.", "workers", ())


def test_a_successor_keeps_the_counts_but_not_the_gauges():
    with create_table_file() as file:
        reader = SeriesTable(file.fileno())
        first = SeriesTable(file.fileno())
        first.values[first.index(COUNTER)] += 2
        assert reader.read() == {COUNTER: 2}
        first.values[first.index(GAUGE)] = 1
        assert reader.read() == {COUNTER: 2, GAUGE: 1}

        SeriesTable(file.fileno()).clear_gauges()
        successor = SeriesTable(file.fileno())
        successor.values[successor.index(COUNTER)] += 1
        assert reader.read() == {COUNTER: 3, GAUGE: 0}


def test_a_full_table_leaves_a_series_out_and_harms_no_other(caplog):
    with create_table_file() as file:
        table = SeriesTable(file.fileno())
    table.values[table.index(COUNTER)] += 1
    table.values[table.index(GAUGE._replace(meaning="x" * 2**26))] = 5
    assert table.read() == {COUNTER: 1}
    assert "too many metrics" in caplog.text
