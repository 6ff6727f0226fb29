// Cutting a table to the width of a sheet of paper, so that no number has to shrink or break.
"use strict";

const sheets = (() => {
  const MOST_COLUMNS = 6;

  // A copy with the rows' names, and the columns from `first` to before `end`.
  function part(table, first, end) {
    const copy = table.cloneNode(true);
    for (const row of copy.rows) {
      if (row.classList.contains("group")) row.cells[0].colSpan = end - first + 1;
      else [...row.cells].slice(1).filter((_, at) => at < first || at >= end).forEach((cell) => cell.remove());
    }
    copy.classList.add("sheet");
    return copy;
  }

  return {
    cut(table) {
      const columns = table.rows[0].cells.length - 1;
      if (columns <= MOST_COLUMNS || table.hidden) return;
      const size = Math.ceil(columns / Math.ceil(columns / MOST_COLUMNS));
      for (let first = 0; first < columns; first += size) table.before(part(table, first, Math.min(first + size, columns)));
      table.hidden = true;
    },
    restore() {
      for (const copy of document.querySelectorAll("table.sheet")) copy.remove();
      for (const table of document.querySelectorAll("table[hidden]")) table.hidden = false;
    },
  };
})();
