/** Finding, naming, showing and running the cells that a diagnostic refers to. */

import type { Cell, ICellModel, ICodeCellModel } from '@jupyterlab/cells';
import { type Notebook, NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';

import type { CellReference, Location } from './diagnostic';

/**
 * The cell that the kernel means.
 *
 * Notebooks run by nbclient or saved in an old format give no usable id. The execution count then stands in, but counts
 * repeat from one kernel to the next, so the cell must also pass `resembles`.
 */
export function findCell(
  notebook: Notebook,
  { id, count }: CellReference,
  resembles: (cell: ICellModel) => boolean
): Cell | undefined {
  const cells = codeCells(notebook);
  return (
    cells.find(({ model }) => model.id === id) ??
    cells.find(({ model }) => count !== null && executionCount(model) === count && resembles(model))
  );
}

/** The cell that a diagnostic points into. */
export function findLocation(notebook: Notebook, location: Location): Cell | undefined {
  return findCell(
    notebook,
    location,
    cell => textOf(cell).split(/\r\n?|\n/)[location.line - 1] === location.sourceLine
  );
}

export function codeCells(notebook: Notebook): Cell[] {
  return notebook.widgets.filter(cell => !cell.isDisposed && cell.model.type === 'code');
}

export function modelsOf(notebook: Notebook): ICellModel[] {
  return codeCells(notebook).map(cell => cell.model);
}

export function executionCount(cell: ICellModel): number | null {
  return (cell as ICodeCellModel).executionCount ?? null;
}

export function cellName(count: number | null): string {
  return count === null ? 'another cell' : `In [${count}]`;
}

export function textOf(cell: ICellModel): string {
  return cell.sharedModel.getSource();
}

/** Scrolls to a cell, which may have no editor yet, and puts the cursor on a line of it. */
export async function reveal(notebook: Notebook, cell: Cell, line: number | null): Promise<void> {
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell); // this also opens a collapsed heading above it
  await notebook.scrollToItem(notebook.activeCellIndex, 'smart').catch(() => undefined); // a later scroll took over
  await cell.ready;
  if (cell.isDisposed) {
    return;
  }
  cell.inputHidden = false;
  const { editor } = cell;
  if (editor && line) {
    const position = { line: Math.min(line, editor.lineCount) - 1, column: 0 };
    notebook.mode = 'edit';
    editor.setCursorPosition(position);
    editor.revealPosition(position);
  } else {
    notebook.activate();
  }
}

/** Runs one cell, and says whether it ran to its end. */
export function run({ content, sessionContext }: NotebookPanel, cell: Cell): Promise<boolean> {
  if (typeof NotebookActions.runCells === 'function') {
    return NotebookActions.runCells(content, [cell], sessionContext);
  }
  // JupyterLab 4.0 can run only the selection.
  content.deselectAll();
  content.activeCellIndex = content.widgets.indexOf(cell);
  return NotebookActions.run(content, sessionContext);
}
