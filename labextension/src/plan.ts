/** Matches what the kernel proposes to the notebook as it is now, after any edits, splits, merges and deletions. */

import type { Cell } from '@jupyterlab/cells';
import type { Notebook } from '@jupyterlab/notebook';

import { cellName, codeCells, findCell, modelsOf } from './cells';
import { diagnosticsIn } from './diagnostic';
import type { Proposal, Statement } from './kernel';
import { markerOf, whyNotMarkable, withoutMarkers } from './marker';

export interface Plan {
  mark: Cell[];
  rerun: Cell | null;
  /** What is no longer as it was at the warning, in sentences. The user is asked if there is any. */
  surprises: string[];
}

export function planFix(notebook: Notebook, id: string, proposal: Proposal): Plan {
  const mark = new Set<Cell>();
  const surprises = new Set(
    proposal.redefined.map(
      ({ name, count }) =>
        `\`${name}\` was defined again in ${cellName(count)} after this warning. Workers will get the newer one.`
    )
  );
  for (const statement of proposal.statements) {
    const [cell, name] = [cellOf(notebook, statement), cellName(statement.count)];
    const reason = cell && !markerOf(cell.model) && whyNotMarkable(cell.model, modelsOf(notebook));
    if (!cell) {
      surprises.add(`What ${name} ran is no longer in this notebook, so the fix lasts until the kernel restarts.`);
    } else if (reason) {
      surprises.add(`The fix lasts until the kernel restarts, as ${name} gets no marker. It ${reason}.`);
    } else {
      mark.add(cell);
    }
    if (cell && !holds(cell, statement.source)) {
      surprises.add(`You edited \`${statement.name}\` after ${name} ran. Workers get it as it ran, until you run it.`);
    }
  }
  const warned = proposal.obstacle ? null : proposal.rerun;
  const rerun = warned && warnedCell(notebook, id, warned);
  if (rerun && withoutMarkers(textOf(rerun)).trim() !== withoutMarkers(warned.source).trim()) {
    surprises.add(`You edited ${cellName(warned.count)} after it ran. The new text is what will run.`);
  }
  return { mark: [...mark], rerun, surprises: [...surprises] };
}

/** A split leaves the id with one half, so the text decides. */
function cellOf(notebook: Notebook, statement: Statement): Cell | null {
  const own = findCell(notebook, statement, () => true);
  const isThere = own && (holds(own, statement.source) || defines(own, statement.name));
  return isThere ? own : nearestThatHolds(notebook, statement.source, own);
}

function warnedCell(notebook: Notebook, id: string, warned: NonNullable<Proposal['rerun']>): Cell | null {
  const own = findCell(notebook, warned, model => diagnosticsIn(model).some(item => item.id === id));
  const showing = codeCells(notebook).filter(cell => diagnosticsIn(cell.model).some(item => item.id === id));
  if (own && holds(own, warned.call)) {
    return own;
  }
  const halves = showing.filter(cell => holds(cell, warned.call));
  return halves[0] ?? (own && (nearestThatHolds(notebook, warned.call, own, 1) ?? own)) ?? null;
}

function nearestThatHolds(notebook: Notebook, text: string, near: Cell | undefined, within = Infinity): Cell | null {
  const cells = codeCells(notebook);
  const distance = (cell: Cell) => Math.abs(cells.indexOf(cell) - (near ? cells.indexOf(near) : cells.length));
  const found = cells.filter(cell => holds(cell, text) && distance(cell) <= within);
  return found.sort((a, b) => distance(a) - distance(b))[0] ?? null;
}

/** Compares whole lines without their indents, which IPython may have removed. */
function holds(cell: Cell, text: string): boolean {
  const flat = (source: string) => `\n${source.trim().replace(/\s*\n\s*/g, '\n')}\n`;
  return flat(textOf(cell)).includes(flat(text));
}

function defines(cell: Cell, name: string): boolean {
  const bindings = textOf(cell).matchAll(/^\s*(?:(?:async\s+)?(?:def|class|type)\s+([^\s(:[=]+)|([^\s=]+)\s*=)/gm);
  return [...bindings].some(match => (match[1] ?? match[2]) === name);
}

function textOf(cell: Cell): string {
  return cell.model.sharedModel.getSource();
}
