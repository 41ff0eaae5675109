/** "Make portable and rerun": marks the defining cells, runs them, and runs the warned cell again. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import type { Notebook, NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { cellName, executionCount, findCell, run } from './cells';
import { type Diagnostic, diagnosticsIn } from './diagnostic';
import { element, listed, prose } from './dom';
import { confirmDiagnostic } from './kernel';
import { addMarker, isEditable, markerOf, removeMarker } from './marker';
import type { Settings } from './settings';

export const FIX_LABEL = 'Make portable and rerun';
export const NOT_FROM_THIS_KERNEL =
  'This message did not come from the running kernel. Run the cell again to get the fix.';

const UNDO_OFFERED_MS = 10_000;
const LOADS_NBSAFE = /^\s*%(?:re)?load_ext\s+nbsafe\b/m;

/** Why nothing was changed, in words for the user. */
class Refusal extends Error {}

interface Plan {
  mark: Cell[];
  /** Those of `mark` whose text is no longer what the kernel ran. */
  edited: Cell[];
  /** Those of `mark` that come before `%load_ext nbsafe`, or hold it. A new kernel will not know their marker. */
  early: Cell[];
  rerun: Cell | null;
  remake: string[];
}

/**
 * Takes only an id, since nothing else in an output can be trusted: the plan comes from the kernel's copy.
 * `proceed` is called when the kernel has answered, and can still call the fix off. Returns what to tell the user.
 */
export async function applyFix(
  panel: NotebookPanel,
  id: string,
  settings: Settings,
  proceed: () => boolean
): Promise<string> {
  const diagnostic = await confirmDiagnostic(panel.sessionContext, id);
  if (!proceed()) {
    return '';
  }
  try {
    const plan = planFix(panel.content, diagnostic);
    if (!(plan.remake.length || plan.edited.length || plan.early.length || settings.values.alwaysAsk)) {
      return await carryOut(panel, plan, settings);
    }
    // Planned again because a collaborator can change the notebook while the dialog is open.
    return (await agreeTo(plan)) ? await carryOut(panel, planFix(panel.content, diagnostic), settings) : '';
  } catch (error) {
    if (error instanceof Refusal) {
      return error.message;
    }
    throw error;
  }
}

export function remakeNotice(names: string[]): string {
  const verb = names.length === 1 ? 'was' : 'were';
  return `${quoted(names)} ${verb} made from the old definition, and will have to be made again.`;
}

function planFix(notebook: Notebook, diagnostic: Diagnostic | null): Plan {
  if (!diagnostic?.fix) {
    throw new Refusal(NOT_FROM_THIS_KERNEL);
  }
  const { fix, id } = diagnostic;
  const mark = new Set<Cell>();
  const edited = new Set<Cell>();
  for (const target of fix.mark) {
    const cell = findCell(notebook, target, model => model.sharedModel.getSource() === target.source);
    if (!cell) {
      throw new Refusal(`Nothing was changed: ${cellName(target.count)} is no longer in this notebook.`);
    }
    if (!markerOf(cell.model) && !isEditable(cell.model)) {
      throw new Refusal(`Nothing was changed: ${cellName(target.count)} is read-only.`);
    }
    mark.add(cell);
    if (withoutMarker(cell).trim() !== target.source.trim()) {
      edited.add(cell);
    }
  }
  const warned = fix.rerun && findCell(notebook, fix.rerun, model => diagnosticsIn(model).some(item => item.id === id));
  // Until the old objects are replaced, the warned cell would fail as before. Which cells replace them, and what else
  // was done to them since, only the user knows.
  const rerun = fix.remake.length ? null : (warned ?? null);
  const loadsAt = notebook.widgets.findIndex(
    ({ model }) => model.type === 'code' && LOADS_NBSAFE.test(model.sharedModel.getSource())
  );
  const early = [...mark].filter(cell => notebook.widgets.indexOf(cell) <= loadsAt);
  return { mark: [...mark], edited: [...edited], early, rerun, remake: fix.remake };
}

async function agreeTo({ mark, edited, early, rerun, remake }: Plan): Promise<boolean> {
  const others = rerun && !mark.includes(rerun) ? `, and then ${named([rerun])}` : '';
  const paragraphs = [
    remake.length ? remakeNotice(remake) : '',
    edited.length ? `You edited ${named(edited)} after it ran. The new text is what will run.` : '',
    `This marks ${named(mark)} portable and runs ${mark.length === 1 ? 'it' : 'them'}${others}.`,
    remake.length ? whatIsLeft(remake) : '',
    early.length ? `Before you restart the kernel, move \`%load_ext nbsafe\` to a cell above ${named(early)}.` : ''
  ];
  const node = element(
    'div',
    'nbsafe-dialog',
    ...paragraphs.filter(Boolean).map(text => element('p', '', prose(text)))
  );
  const label = rerun ? FIX_LABEL : 'Make portable';
  const { button } = await showDialog({
    title: `${label}?`,
    body: new Widget({ node }),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label })]
  });
  return button.accept;
}

async function carryOut(panel: NotebookPanel, { mark, rerun, remake }: Plan, settings: Settings): Promise<string> {
  const changed = mark.filter(cell => addMarker(cell.model, settings.values.marker));
  if (changed.length) {
    offerUndo(panel.content, changed);
  }
  if (!(await run(panel, toRun(mark, rerun)))) {
    return 'The cells are marked, but they did not run to the end.';
  }
  return remake.length ? `Made portable. ${whatIsLeft(remake)}` : 'Made portable. Now run this cell again.';
}

/** The edit may be off screen, and the card goes when its cell runs, so a notification says what happened. */
function offerUndo(notebook: Notebook, cells: Cell[]): void {
  const ids = cells.map(cell => cell.model.id);
  const undo = () =>
    notebook.widgets.filter(({ model }) => ids.includes(model.id)).forEach(({ model }) => removeMarker(model));
  Notification.success(`Marked ${cells.length === 1 ? '1 cell' : `${cells.length} cells`} portable`, {
    autoClose: UNDO_OFFERED_MS,
    actions: [{ label: 'Undo', caption: 'Remove the marker again', callback: undo }]
  });
}

function toRun(mark: Cell[], rerun: Cell | null): Cell[] {
  return rerun ? [...mark.filter(cell => cell !== rerun), rerun] : mark;
}

function withoutMarker({ model }: Cell): string {
  const source = model.sharedModel.getSource();
  const marker = markerOf(model);
  return marker ? source.slice(0, marker.start) + source.slice(marker.end) : source;
}

function whatIsLeft(remake: string[]): string {
  return `Next, run the code that makes ${quoted(remake)}, and then this cell.`;
}

function named(cells: Cell[]): string {
  return listed(cells.map(cell => cellName(executionCount(cell.model))));
}

function quoted(names: string[]): string {
  return listed(names.map(name => `\`${name}\``));
}
