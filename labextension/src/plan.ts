/**
 * Matches what the kernel proposes to the notebook as it is on screen.
 *
 * The kernel knows cells as they ran. Since then they may have been edited, split, merged, copied or deleted, so a cell
 * is recognised by its text as well as by its id. Nothing here changes the notebook.
 */

import type { Cell } from '@jupyterlab/cells';
import type { Notebook } from '@jupyterlab/notebook';

import { cellName, codeCells, findCell, modelsOf, textOf } from './cells';
import type { Proposal, Statement, WarnedCell } from './kernel';
import { markerOf, whyNotMarkable, withoutMarkers } from './marker';

export interface Plan {
  /** Why the fix cannot work in this notebook. */
  refusal: string | null;
  mark: Cell[];
  rerun: Cell | null;
  /** What the user may not expect, in sentences. If there is any, the user is asked first. */
  questions: string[];
}

/** `clicked` is the cell that shows the card. It is undefined for a card in a view of its own. */
export function planFix(notebook: Notebook, proposal: Proposal, clicked: Cell | undefined): Plan {
  const warned = proposal.rerun;
  const calling = warned && callingCell(notebook, warned, clicked);
  const rerun = proposal.obstacle ? null : calling;
  const mark = new Set<Cell>();
  const questions = new Set(proposal.questions);

  for (const statement of proposal.statements) {
    const name = cellName(statement.count);
    const cell = definingCell(notebook, statement, statement.count === warned?.count ? calling : null);
    const runsAgain = cell === calling;
    if (!cell) {
      questions.add(`What ${name} ran is no longer in this notebook, so the fix lasts until the kernel restarts.`);
      continue;
    }
    const reason = markerOf(cell.model) ? null : whyNotMarkable(cell.model, modelsOf(notebook));
    if (reason && runsAgain) {
      // Run again without a marker, it would replace what was made portable.
      const refusal = `Nothing was changed. This cell needs the marker, but it ${reason}.`;
      return { refusal, mark: [], rerun: null, questions: [] };
    }
    if (reason) {
      questions.add(`The fix lasts until the kernel restarts, as ${name} gets no marker. It ${reason}.`);
    } else {
      mark.add(cell);
    }
    if (!runsAgain && !holds(cell, statement.source)) {
      questions.add(`You edited \`${statement.name}\` after ${name} ran. Workers get it as it ran, until you run it.`);
    }
  }
  if (warned && rerun && withoutMarkers(textOf(rerun.model)).trim() !== withoutMarkers(warned.source).trim()) {
    questions.add(`You edited ${cellName(warned.count)} after it ran. The new text is what will run.`);
  }
  return { refusal: null, mark: [...mark], rerun, questions: [...questions] };
}

/**
 * The cell that holds a statement now. A split leaves the id with one half, so the text decides.
 *
 * `calling` is given for a statement of the warned cell's own, such as a lambda in the call.
 */
function definingCell(notebook: Notebook, statement: Statement, calling: Cell | null): Cell | null {
  const original = findCell(notebook, statement, () => true);
  const expected = [calling, original].find(cell => cell && holdsStatement(cell, statement));
  return expected ?? nearestThatHolds(notebook, statement.source, original) ?? calling;
}

/** The cell to run again. Null if no cell can be told to be it. */
function callingCell(notebook: Notebook, warned: WarnedCell, clicked: Cell | undefined): Cell | null {
  const original = findCell(notebook, warned, model => model === clicked?.model);
  const cell = clicked ?? original;
  if (cell && holds(cell, warned.call)) {
    return cell; // which may be a copy of the original, with a copy of its card
  }
  if (!original || cell !== original) {
    return null;
  }
  // The call was edited, or a split has left it in the next cell.
  return nearestThatHolds(notebook, warned.call, original, 1) ?? original;
}

/** The cell with this text that is nearest to `near`, or else to the notebook's end, and at most `within` cells away. */
function nearestThatHolds(notebook: Notebook, text: string, near: Cell | undefined, within = Infinity): Cell | null {
  const cells = codeCells(notebook);
  const start = near ? cells.indexOf(near) : cells.length;
  const distance = (cell: Cell) => Math.abs(cells.indexOf(cell) - start);
  const found = cells.filter(cell => holds(cell, text) && distance(cell) <= within);
  return found.sort((a, b) => distance(a) - distance(b))[0] ?? null;
}

/** Whether a cell has the statement, or an edited one that defines the same name. */
function holdsStatement(cell: Cell, { source, name }: Statement): boolean {
  const binding = /^\s*(?:(?:async\s+)?(?:def|class|type)\s+(?<defined>[^\s(:[=]+)|(?<assigned>[^\s=]+)\s*=)/gm;
  const names = [...textOf(cell.model).matchAll(binding)].map(({ groups }) => groups?.defined ?? groups?.assigned);
  return holds(cell, source) || names.includes(name);
}

/** Whether a cell has these whole lines. Indents are ignored, since IPython may have removed them. */
function holds(cell: Cell, text: string): boolean {
  const unindented = (source: string) => `\n${source.trim().replace(/\s*\n\s*/g, '\n')}\n`;
  return unindented(textOf(cell.model)).includes(unindented(text));
}
