"""`read_table` returns the same values for every file format, dialect and layout of a table."""

import csv
import datetime
import io
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tinygrad_mlp.tables import TableError, limits, read_table

NAMES = ["cidade", "preço", "quartos", "data"]
ROWS = [
    ["São Paulo", 1250.5, 3, datetime.date(2024, 1, 31)],
    ["Belém", 80.25, 1, datetime.date(2024, 2, 1)],
    ["São Paulo", -7.0, 2, datetime.date(2023, 12, 5)],
    ["Maceió", 0.125, 4, datetime.date(2024, 3, 15)],
    ["Belém", 1.234, 2, datetime.date(2024, 8, 9)],
]


def make_csv(separator=",", comma=False, date="%Y-%m-%d", names=NAMES, **options):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\n", **options)
    writer.writerows([names] if names else [])
    for city, price, rooms, day in ROWS:
        price = str(price).replace(".", ",") if comma else price
        writer.writerow([city, price, rooms, day.strftime(date)])
    return buffer.getvalue()


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read_content


@pytest.fixture
def read_column(read_content):
    def read_column(cells, separator="\t", **options):
        """Parse `cells` as the first of two columns, and return its values and the notes."""
        lines = [f'"{cell}"{separator}{"ab"[row % 2]}\n' for row, cell in enumerate(cells)]
        table = read_content(f"x{separator}y\n" + "".join(lines), **options)
        values = [None if pd.isna(value) else value for value in table.frame["x"]]
        return values, " ".join(table.notes)

    return read_column


def make_workbook(rows, origin=(1, 1), notes_first=False):
    book = openpyxl.Workbook()
    for row_index, row in enumerate(rows):
        for column_index, value in enumerate(row):
            book.active.cell(origin[0] + row_index, origin[1] + column_index, value)
    book.create_sheet("Notas", 0 if notes_first else 1)["A1"] = "Leia-me"
    book.create_sheet("Vazia")
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def assert_matches_sample(table, names=NAMES):
    assert list(table.frame) == names
    assert table.frame.values.tolist() == [[*row[:3], pd.Timestamp(row[3])] for row in ROWS]


BRAZILIAN = make_csv(";", comma=True, date="%d/%m/%Y")
VARIANTS = {
    "plain": make_csv(),
    "tabs": make_csv("\t"),
    "bars": make_csv("|"),
    "spaces": make_csv(" "),
    "runs of spaces and tabs": make_csv(" ").replace(" 2", "  \t2").replace('" ', '"    '),
    "quoted": make_csv(quoting=csv.QUOTE_ALL),
    "quoted decimal commas": make_csv(comma=True),
    "brazilian": BRAZILIAN,
    **{name: BRAZILIAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"]},
    "utf-16 big-endian": ("\ufeff" + BRAZILIAN).encode("utf-16-be"),
    "decomposed accents": unicodedata.normalize("NFD", make_csv()),
    "crlf": make_csv().replace("\n", "\r\n"),
    "cr": make_csv().replace("\n", "\r"),
    "stray spaces": make_csv().replace(",", " ,  "),
    "empty rows": "\n" + make_csv().replace("\n", "\n,,,\n  \n"),
    "trailing separators": make_csv().replace("\n", ",,\n"),
    "title": "Preços de imóveis, 2024\n\n" + BRAZILIAN,
    "padded title": "Preços de imóveis;;;\nGerado em;31/01/2024;;\n" + BRAZILIAN,
    "comments": "# made by a program, version 2\n" + make_csv(),
    "sep line": "sep=;\n" + BRAZILIAN,
    "units": make_csv().replace("\n", "\n,R$,un.,dia\n", 1),
    "units that are dashes": make_csv().replace("\n", "\n-,-,-,-\n", 1),
    "doubled tabs": make_csv("\t").replace("\t2\t", "\t\t2\t"),
    "group names": "Local,Imóvel,Imóvel,\n" + make_csv(),
    "total and source": BRAZILIAN + "Total;1325,109;12;\n\nFonte: IBGE\n",
    "long footnote": BRAZILIAN + "Total;1325,109;12;\nFonte: SIM\nEm 2011, o formulário mudou.\n",
    "repeated header": make_csv().replace("Maceió", ",".join(NAMES) + "\nMaceió"),
    "month first": make_csv(date="%m/%d/%y"),
    "dotted dates": make_csv(date="%d.%m.%Y"),
    "month names": make_csv(date="%b %d, %Y"),
    "portuguese months": make_csv(date="%d/%b/%y").replace("Feb", "fev").replace("Dec", "dez"),
    "basic ISO dates": make_csv(date="%Y%m%d"),
    "basic ISO timestamps": make_csv(date="%Y%m%dT000000Z"),
    "padded with commas": BRAZILIAN.replace("\n", ",,\n"),
    "xlsx": make_workbook([NAMES, *ROWS]),
    "xlsx with a title": make_workbook(
        [["Imóveis"], [], NAMES, *ROWS], origin=(2, 3), notes_first=True
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_parse_identically(read_content, variant):
    assert_matches_sample(read_content(VARIANTS[variant]))


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_headerless_table_keeps_first_row(read_content, separator):
    table = read_content(make_csv(separator, comma=separator == ";", names=None))
    assert_matches_sample(table, [f"column {n}" for n in (1, 2, 3, 4)])


def test_space_aligned_numbers_with_tab_and_quoted_text(read_content):
    table = read_content(
        '18.0   8   307.0   ?\t"ford torino"\n15.0   8   350.0   12.\t"amc rebel"\n' * 3
    )
    assert table.frame.iloc[1].tolist() == [15, 8, 350, 12, "amc rebel"]


@pytest.mark.parametrize("header", ["", "cor,tamanho,classe\n"])
def test_text_only_table_keeps_every_row(read_content, header):
    table = read_content(header + "azul,grande,sim\nverde,médio,não\nazul,médio,não\n" * 4)
    assert len(table.frame) == 12
    assert table.names[0] == ("cor" if header else "column 1")


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("0,1,2\n.5,.1,7\n.2,.4,9\n", ["0", "1", "2"]),
        ("uf,2019,2020,2021\nSP,5,1,7\nRJ,2,4,9\n", ["uf", "2019", "2020", "2021"]),
        (",a,a\n0,1.5,2\n1,2.5,3\n", ["column 1", "a", "a (2)"]),
        ('"a" "b"\n"1" 1.5 2\n"2" 2.5 3\n', ["column 1", "a", "b"]),
        ('"a" "b"\n"Mazda RX4" 1.5 2\n"Fiat 128" 2.5 3\n', ["column 1", "a", "b"]),
        ('"a\tb ";"c\nd"\n1;2\n3;4\n', ["a b", "c d"]),
    ],
)
def test_unusual_headers(read_content, content, names):
    table = read_content(content)
    assert (list(table.frame), len(table.frame)) == (names, 2)


def test_header_and_expect_options(read_content):
    content = "0.5,1.7,class\n1,2,a\n3,4,b\n5,6,a\n"
    assert list(read_content(content, header=1).frame) == ["0.5", "1.7", "class"]
    assert list(read_content(content, expect=["class"]).frame) == ["0.5", "1.7", "class"]
    assert len(read_content(content, header=0).frame) == 4
    assert_matches_sample(read_content("Preço\n" + BRAZILIAN, expect=["preço"]))
    assert read_content("Vendas, 2024\n\nloja,y\n" + "a,1\nb,2\n" * 5, expect=["y"]).names == [
        "loja",
        "y",
    ]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "2.000", "987,25"], [1234.5, 2000, 987.25]),
        (["1,234.5", "2,000", "987.25"], [1234.5, 2000, 987.25]),
        (["25.461", "28.972", "3"], [25.461, 28.972, 3]),
        (["1.234.567", "12"], [1234567, 12]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["12,5", "13.75"], [12.5, 13.75]),
        (["R$ 1.200,00", "-R$ 5,50", "R$ -"], [1200, -5.5, 0]),
        (["$1,200.00", "($5.50)", "1 234.5"], [1200, -5.5, 1234.5]),
        (["12,5%", "7 %", "\N{MINUS SIGN}3"], [12.5, 7, -3]),
        (["1,5E-03", "1,234e2"], [0.0015, 123.4]),
        (["\uff11\uff0e\uff15", "2"], [1.5, 2]),
        (["1", "NA", "?", "", "#N/D", "n/a", "-", "2"], [1, *[None] * 6, 2]),
    ],
)
def test_localized_numbers(read_column, cells, values):
    assert read_column(cells)[0] == values


@pytest.mark.parametrize("invalid", ["12 kg", "1O", "#DIV/0!", "inf", "1e999", "1_0", "1.2.3"])
@pytest.mark.parametrize("row", [0, 2, 3])
def test_invalid_cell_is_missing_and_noted(read_column, invalid, row):
    cells, expected = ["1.5", "2.5", "3.5"], [1.5, 2.5, 3.5]
    cells.insert(row, invalid), expected.insert(row, None)
    values, notes = read_column(cells)
    assert values == expected
    assert f"line {row + 2} has {invalid!r}" in notes


def test_mixed_codes_are_text_and_noted(read_column):
    values, notes = read_column(["2", "3", "4", "5more"] * 5)
    assert values[:4] == ["2", "3", "4", "5more"]
    assert "'5more'" in notes


def test_na_in_text_column_is_a_category(read_column):
    assert read_column(["EU", "NA", "None", "?", "", "AS"])[0] == [
        "EU",
        "NA",
        "None",
        None,
        None,
        "AS",
    ]


def test_label_variants_merge_except_short_codes(read_column):
    values, notes = read_column(["Sim", "SIM", "Sim", "sim.", "a", "A"])
    assert values == ["Sim", "Sim", "Sim", "Sim", "a", "A"]
    assert "'SIM'" in notes


@pytest.mark.parametrize(
    ("cells", "option", "values"),
    [
        (["1,234", "5,678"], {"decimal": ","}, [1.234, 5.678]),
        (["1,234", "5,678"], {"decimal": "."}, [1234, 5678]),
        (["1.234", "1.234.567"], {"decimal": ","}, [1234, 1234567]),
        (["R$ 1.250", "R$ 980"], {"decimal": ","}, [1250, 980]),
        (["25.461", "12,5", "28.972"], {"decimal": "."}, [25.461, 12.5, 28.972]),
        (["01/02/2024", "03/04/2024"], {"dates": "dmy"}, ["2024-02-01", "2024-04-03"]),
        (["01/02/2024", "03/04/2024"], {"dates": "mdy"}, ["2024-01-02", "2024-03-04"]),
        (["31/01/2024", "01/31/2024"], {"dates": "dmy"}, ["2024-01-31", None]),
    ],
)
def test_ambiguity_error_names_column_and_option(read_column, cells, option, values):
    with pytest.raises(TableError, match=f"Column 'x' .*line 2.*--{next(iter(option))}"):
        read_column(cells)
    expected = [pd.Timestamp(value) if isinstance(value, str) else value for value in values]
    assert read_column(cells, **option)[0] == expected


def test_other_columns_resolve_ambiguity(read_content):
    table = read_content("a;b;c\n1,234;2,5;01/02/2024\n5,678;3,5;03/04/2024\n")
    assert table.frame.iloc[0].tolist() == [1.234, 2.5, pd.Timestamp("2024-02-01")]
    assert "--decimal" in table.notes[0] and "--dates" in table.notes[1]
    assert read_content('a,b\n"1,234",2.5\n987,3.5\n').frame["a"].tolist() == [1234, 987]


def test_single_dot_defaults_to_decimal_point(read_content):
    table = read_content("a;b\n1.250;2,5\n980;3,5\n")
    assert table.frame["a"].tolist() == [1.25, 980]
    assert "read as 1.25." in table.notes[0]
    grouped = "a;b\n1.250;1.002,5\n980;3,5\n"
    with pytest.raises(TableError, match=r"Column 'a' is ambiguous.*--decimal"):
        read_content(grouped)
    assert read_content(grouped, decimal=",").frame.values[0].tolist() == [1250, 1002.5]
    assert read_content(grouped, decimal=".").frame.values[0].tolist() == [1.25, 1002.5]


@pytest.mark.parametrize("training", ["x,y\n800,a\n990,b\n", "x,y\n800.5,a\n990.5,b\n"])
def test_training_range_alone_does_not_imply_thousands(read_content, training):
    with pytest.raises(TableError, match="Column 'x' is ambiguous"):
        read_content("x;y\n1.250;a\n", like=[*read_content(training).columns.values()])


@pytest.mark.parametrize("error_value", ["Inf", "-inf", "#DIV/0!", "#VALOR!", "####"])
def test_error_values_keep_column_numeric(read_column, error_value):
    values, notes = read_column(["1", error_value, error_value, "2", error_value] * 4)
    assert values == [1, None, None, 2, None] * 4
    assert "12 cells" in notes


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("a;b", "R$ 1,5;R$ 2,5"),
        ("a;b", " R$  1,5 ; R$  2,5 "),
        ("a,b", "$ 1.5,$ 2.5"),
        ("a b", "1,5 2,5"),
        ("Vendas, 2024\n\na\tb", "1,5\t2,5"),
        ("dia;a;b", "13/01/2020 10:00:00;1,5;2,5"),
        ("# a b", "1.5e+00 2.5e+00"),
        ("dia;a;b", "sexta-feira, 1 de março de 2024 às 10 h;1,5;2,5"),
        ("nome;a;b", "'Ana' d\\'Ávila;1,5;2,5"),
    ],
)
def test_separator_detection_ignores_spaces_and_symbols(read_content, header, row):
    assert (
        read_content(header + f"\n{row}" * 40).frame[["a", "b"]].values.tolist()
        == [[1.5, 2.5]] * 40
    )


def test_separator_detection_tolerates_missing_cell(read_content):
    content = '18.0   8   307.0   130.\t"ford torino"\n' * 30 + '15.0   8   350.0   ?\t"amc"\n'
    assert read_content(content).frame.shape == (31, 5)


def test_headerless_spaces_with_decimal_commas_are_ambiguous(read_content):
    content = "0,4659 0,0921 3,1588 1\n0,2871 0,7342 1,9054 0\n" * 9
    with pytest.raises(TableError, match="--separator space"):
        read_content(content)
    assert read_content(content, separator="space").frame.values[0].tolist() == [
        0.4659,
        0.0921,
        3.1588,
        1,
    ]


def test_single_cell_rows_suggest_text_to_columns(read_content):
    with pytest.raises(TableError, match="Text to Columns"):
        read_content('"a,b,c"\n' + '"1.5,2.5,x"\n"3.5,4.5,y"\n' * 9).find("c")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_detection_handles_symbols(read_content, encoding):
    words = ["AÇÃO", "µg/m³", "½", "1ª", "€"] * 6
    table = read_content("".join(f"{n};{word}\n" for n, word in enumerate(words)).encode(encoding))
    assert table.frame["column 2"].tolist() == words


def test_times_and_invalid_dates(read_column):
    cells = ["1/31/2024 6:30 PM", "2/1/2024 12:05 AM", "2024-03-01T10:00:00-03:00", "2/30/2024"]
    expected = ["2024-01-31 18:30", "2024-02-01 00:05", "2024-03-01 10:00"]
    assert read_column(cells)[0] == [*map(pd.Timestamp, expected), None]


def test_ranges_are_not_dates(read_column):
    assert read_column(["10-19", "0-4", "10-19", "5-9"])[0] == ["10-19", "0-4", "10-19", "5-9"]


def test_numeric_workbook_cells_ignore_decimal_option(read_content):
    table = read_content(make_workbook([["a", "b"], [1.234, "1.234"], ["2,5", "2,5"]]), decimal=",")
    assert table.frame.values.tolist() == [[1.234, 1234], [2.5, 2.5]]


def test_sheet_selection_and_merged_cells(read_content):
    book = openpyxl.load_workbook(
        io.BytesIO(make_workbook([["lote", "y"], ["A", 1], [None, 2]], (2, 3)))
    )
    book.active.merge_cells("C3:C4")
    for number in range(30):
        book["Notas"].append([number, "mais"])
    book.save(buffer := io.BytesIO())
    assert read_content(buffer.getvalue(), expect=["y"]).frame.values.tolist() == [
        ["A", 1],
        ["A", 2],
    ]


def test_categorical_and_skip_options(read_content):
    table = read_content(
        "zip,when,y\n01310,1/2/2024,1\n20040,3/4/2024,2\n", categorical="zip", skip=2
    )
    assert table.frame["zip"].tolist() == ["01310", "20040"]
    assert table.frame["when"].isna().all()


def test_like_reuses_column_formats(read_content):
    training = read_content(
        "Portas;Preço;dia\n" + "2;1.200,5;31/01/2024\nvan;3,5;01/02/2024\nbus;1;\n" * 3
    )
    inference = read_content(
        "dia;preco;outra;PORTAS\n01/02/2024;1.250;1,234;2\n", like=[*training.columns.values()]
    )
    assert inference.frame.iloc[0].to_dict() == {
        "Portas": "2",
        "Preço": 1250,
        "dia": pd.Timestamp("2024-02-01"),
    }


@pytest.mark.parametrize(
    ("training", "inference", "value"),
    [
        ("x;y\n1.200,5;a\n3.400,5;b\n", "x\n1.250\n", 1250),
        ("x;y\n1.200,5;a\n3.400,5;b\n", 'x,y\n"1,250",a\n', 1250),
        ("x;y\n1,5;a\n2,5;b\n", "x\n1.250\n", 1.25),
        ("x,y\n1.5,a\n2.5,b\n", "x;y\n1,250;a\n", 1.25),
        ("x;y\n0,5;a\n9.000,5;b\n", "x,y\n1.250,a\n", 1250),
        ("x,y\n01/31/2024,1\n02/15/2024,2\n", "x;y\n01/02/2024;1,5\n", pd.Timestamp("2024-01-02")),
        ("x,y\n31/01/2024,1\n15/02/2024,2\n", "x,y\n01/02/2024,1\n", pd.Timestamp("2024-02-01")),
    ],
)
def test_like_resolves_ambiguous_cells(read_content, training, inference, value):
    assert read_content(inference, like=[*read_content(training).columns.values()]).frame[
        "x"
    ].tolist() == [value]


@pytest.mark.parametrize("header", ["", "x\n"])
def test_single_column_decimal_commas_are_not_separators(read_content, header):
    like = [*read_content("x;y\n1,5;7\n2,5;9\n", skip="y").columns.values()]
    assert read_content(header + "1,5\n2,5\n", like=like).frame["x"].tolist() == [1.5, 2.5]


def test_like_matches_numeric_column_names(read_content):
    like = [*read_content("0,1,2\n.5,.1,7\n.2,.4,9\n").columns.values()]
    assert read_content("2,0,1\n8,.3,.6\n", like=like).frame.values.tolist() == [[0.3, 0.6, 8]]


def test_workbook_and_exported_csv_match(read_content):
    book = make_workbook([["taxa", "pago", "tamanho"], [0.125, True, 1.5], [0.5, False, 2]])
    saved = "taxa;pago;tamanho\n12,5%;VERDADEIRO;1,5\n50%;FALSO;2\n"
    for training, inference in (book, saved), (saved, book):
        trained = read_content(training, categorical="tamanho")
        assert read_content(inference, like=[*trained.columns.values()]).frame.equals(trained.frame)


def test_out_of_range_value_is_noted(read_content):
    like = [*read_content("kg,y\n3.5,a\n4.5,b\n").columns.values()]
    assert "line 3 has '4100', far beyond" in read_content("kg\n4\n4100\n", like=like).notes[0]


def test_new_rows_are_not_skipped_as_titles_or_totals(read_content):
    like = [*read_content("porte,a,b,c\n" + "média,1,2,3\nalta,4,5,6\n" * 3).columns.values()]
    inference = read_content(
        "Lote: 7\nEm: maio\nporte,a,b,c\nalta,,,\n,NA,NA,NA\nmédia,1,2,3\n", like=like
    )
    assert inference.frame.index.tolist() == [4, 5, 6]


def test_find_prefers_names_to_numbers(read_content):
    table = read_content("b,1,c\n5,7,9\n6,8,1\n")
    assert table.find(["1", 1, "3", "C"]) == ["1", "b", "c"]


def test_random_numbers_round_trip_in_every_notation(read_content):
    values = np.random.default_rng(0).normal(size=1500) * 10.0 ** (np.arange(1500) % 7)
    rows = [f"{value!r};{value:,.2f};{value:_.2f}".split(";") for value in values.tolist()]
    lines = [
        f"{a};{b};{column_index.replace('.', ',').replace('_', '.')}\n"
        for a, b, column_index in rows
    ]
    frame = read_content("".join(lines)).frame.to_numpy()
    assert np.array_equal(frame[:, 0], values)
    np.testing.assert_allclose(frame[:, 1:].T, [values, values], rtol=0, atol=0.00501)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (" \n,,\n", "empty"),
        ("a,b\n", "no rows of data"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n", "Line 3 has 2 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "Line 3 opens a quote"),
        ('{"a": [1, 2],\n"b": [3, 4]}', "does not hold a table"),
        (bytes(range(256)) * 4, "not a workbook, nor text"),
        (make_workbook([NAMES, *ROWS])[:900], "damaged"),
        (make_workbook([]).replace(b"xl/", b"yl/"), "damaged"),
        (",".join("1" * 20_001), "20,001 columns"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_invalid_file_raises(read_content, content, message):
    with pytest.raises(TableError, match=message):
        read_content(content)


def test_oversized_sheet_is_rejected_before_loading(read_content):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    book.save(buffer := io.BytesIO())
    with pytest.raises(TableError, match="stray"):
        read_content(buffer.getvalue())


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_table_over_limit_is_rejected(read_content, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 20)
    with pytest.raises(TableError, match="limit"):
        read_content(make_csv())


def test_missing_file_suggests_similar_name(read_content, tmp_path):
    read_content(make_csv())
    with pytest.raises(TableError, match=r"Did you mean 'table\.csv'"):
        read_table(tmp_path / "tabel.csv")
