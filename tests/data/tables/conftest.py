from itertools import count

import numpy as np
import pytest

from fa_torch.config.table import TableConfig
from fa_torch.data.tables import read_for_prediction, read_table


class Files:
    """Writes tables, and reads them back as plain lists with None for a missing cell."""

    def __init__(self, folder):
        self.folder, self.serial = folder, count()

    def path(self, suffix=".csv"):
        return self.folder / f"table{next(self.serial)}{suffix}"

    def save(self, content):
        if not isinstance(content, str | bytes):
            return content
        path = self.path()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def workbook(self, **sheets):
        import openpyxl

        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(path := self.path(".xlsx"))
        return path

    def columns(self, content, kinds=None, **options):
        table = read_table(self.save(content), TableConfig(**options))
        return table.columns(table.inputs([]), kinds)

    def read(self, content, kinds=None, **options):
        return self.plain(self.columns(content, kinds, **options))

    def predict(self, training, new, **options):
        specs = self.columns(training, **options).specs
        return self.plain(read_for_prediction(self.save(new), specs, TableConfig(**options)).read_as(specs))

    @staticmethod
    def plain(columns):
        cells = {
            name: [None if np.isnan(value) else value for value in values.tolist()]
            for name, values in zip(columns.number_names, columns.numbers.T, strict=True)
        }
        for name, codes, levels in zip(columns.category_names, columns.codes.T, columns.levels, strict=True):
            cells[name] = [None if code < 0 else levels[code] for code in codes]
        return {spec.name: cells[spec.name] for spec in columns.specs}


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("tables"))
