/**
 * "Make portable and rerun", from the click to the notification.
 *
 * 1. The kernel says what the fix would come to, and plan.ts matches that to the notebook.
 * 2. The user is asked about anything unexpected.
 * 3. The kernel makes the definitions portable where they stand.
 * 4. Their cells get the marker, without being run, and the warned cell alone runs again.
 *
 * Anyone can write a saved output, so only the ids of diagnostics are taken from one. The rest comes from the kernel.
 */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import { Widget } from '@lumino/widgets';

import { cellName, executionCount, modelsOf, run } from './cells';
import { diagnosticsIn } from './diagnostic';
import { element, listed, paragraph, plain, quoted } from './dom';
import type { Host } from './host';
import { addInPlace, type Proposal, proposeFix } from './kernel';
import { addMarker, markerOf, removeMarker } from './marker';
import { type Plan, planFix } from './plan';

export const FIX_LABEL = 'Make portable and rerun';

const NOT_FROM_THIS_KERNEL = 'This message did not come from the running kernel. Run the cell again to get the fix.';
const SHOWN_MS = 10_000;
/** A notification shows 140 characters at most, so names that take more than this are only counted. */
const ROOM_FOR_NAMES = 40;

/** One click on a card's button. */
export interface Click {
  /** The id of the card's diagnostic. */
  id: string;
  /** The cell that shows the card. */
  cell: Cell | undefined;
  /** Called when the kernel has first answered. False calls the fix off. */
  mayProceed(): boolean;
  /** Writes on the card. */
  say(text: string): void;
}

export async function applyFix(host: Host, click: Click): Promise<void> {
  const { content, sessionContext } = host.panel;
  // One call can show several cards, and it works only once all of them are fixed.
  const others = click.cell ? diagnosticsIn(click.cell.model).filter(each => each.hasFix && each.id !== click.id) : [];
  const ids = [click.id, ...others.map(each => each.id)];

  /** The plan for an answer of the kernel's. If there can be none, the card says why. */
  const planFor = (answer: Proposal | null): Plan | null => {
    const plan = answer && !answer.refusal ? planFix(content, answer, click.cell) : null;
    const refusal = answer ? (answer.refusal ?? plan?.refusal) : NOT_FROM_THIS_KERNEL;
    click.say(refusal ?? '');
    return refusal ? null : plan;
  };

  const proposal = await proposeFix(sessionContext, ids);
  const plan = click.mayProceed() && planFor(proposal);
  if (!proposal || !plan) {
    return;
  }
  if ((plan.questions.length || host.settings.values.alwaysAsk) && !(await userAgrees(plan, proposal))) {
    return;
  }
  const added = await addInPlace(sessionContext, ids);
  const finalPlan = planFor(added); // a collaborator can change the notebook while the dialog is open
  if (added && finalPlan) {
    await markAndRerun(host, click, finalPlan, added);
  }
}

async function userAgrees({ mark, rerun, questions }: Plan, { names }: Proposal): Promise<boolean> {
  const steps = [
    names.length ? `makes ${quoted(names)} portable` : '',
    mark.length ? `marks ${listed(mark.map(nameOf))}` : '',
    rerun ? `runs only ${nameOf(rerun)}` : 'runs nothing'
  ];
  const paragraphs = [...questions, `This ${listed(steps.filter(Boolean))}.`].map(paragraph);
  const label = rerun ? FIX_LABEL : 'Make portable';
  const { button } = await showDialog({
    title: `${label}?`,
    body: new Widget({ node: element('div', 'nbsafe-dialog', ...paragraphs) }),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label })]
  });
  return button.accept;
}

/** Edits and runs the cells. The edit may be off screen, and the card goes when its cell runs, so it notifies. */
async function markAndRerun(host: Host, click: Click, plan: Plan, { names, obstacle }: Proposal): Promise<void> {
  const marked = plan.mark.filter(cell => markWithoutFlagging(cell, host.settings.values.marker));
  const nextStep = obstacle ?? 'Now run this cell again.';
  const stillPortable = names.length ? ` Workers can use ${quoted(names)} until the kernel restarts. ${nextStep}` : '';
  const actions = marked.length ? [undoAction(host, marked, () => click.say(`Unmarked again.${stillPortable}`))] : [];
  const done = whatWasDone(names, marked.length);

  const { rerun } = plan;
  if (!rerun) {
    click.say(`${names.length ? `Made ${quoted(names)} portable` : done}. ${nextStep}`);
    Notification.info(`${done}. Nothing was run.`, { autoClose: SHOWN_MS, actions });
    return;
  }
  const running = Notification.emit(`${done}. Running the cell…`, 'in-progress', { autoClose: false, actions });
  const hasEnded = await run(host.panel, rerun).catch(() => false);
  Notification.dismiss(running);
  if (rerun.isDisposed) {
    Notification.info(`${done}.`, { autoClose: SHOWN_MS, actions });
  } else if (hasEnded && diagnosticsIn(rerun.model).every(({ severity }) => severity === 'note')) {
    Notification.success(`${done}.`, { autoClose: SHOWN_MS, actions });
  } else {
    const outcome = hasEnded ? 'still warns' : 'did not run to its end';
    Notification.warning(`${done}, but the cell ${outcome}. See its output.`, { autoClose: false, actions });
  }
}

/** "Made square portable and marked 1 cell", or as much of that as is true. */
function whatWasDone(names: string[], cellsMarked: number): string {
  const cells = cellsMarked === 1 ? '1 cell' : `${cellsMarked} cells`;
  if (!names.length) {
    return cellsMarked ? `Marked ${cells}` : 'Found nothing left to mark';
  }
  const what = names.join().length > ROOM_FOR_NAMES ? `${names.length} definitions` : plain(quoted(names));
  return cellsMarked ? `Made ${what} portable and marked ${cells}` : `Made ${what} portable`;
}

/** Adds the marker. JupyterLab would flag the cell as edited, and so invite the very rerun that the fix avoids. */
function markWithoutFlagging(cell: Cell, marker: string): boolean {
  const wasDirty = (cell.model as ICodeCellModel).isDirty;
  const hasChanged = addMarker(cell, marker);
  if (hasChanged && !wasDirty) {
    Reflect.set(cell.model, 'isDirty', false); // does nothing where JupyterLab has no such setter
  }
  return hasChanged;
}

/**
 * The notification's Undo, which takes the markers out again. What the kernel has made portable stays so.
 *
 * A notification can outlive the notebook's tab, so the notebook is found by its path, and the cells by their ids.
 */
function undoAction({ panel, tracker }: Host, cells: Cell[], onUndo: () => void): Notification.IAction {
  const ids = cells.map(cell => cell.model.id);
  let { path } = panel.context;
  panel.context.pathChanged.connect((_, renamed) => (path = renamed));

  const callback = (event: MouseEvent) => {
    const open = tracker.find(each => each.context.path === path);
    if (!open) {
      event.preventDefault(); // the notification stays, for when the notebook is open again
      Notification.warning('That notebook is closed. Open it, and click Undo again.', { autoClose: SHOWN_MS });
      return;
    }
    const marked = modelsOf(open.content).filter(cell => ids.includes(cell.id) && markerOf(cell));
    marked.forEach(removeMarker);
    if (marked.length) {
      onUndo();
      Notification.info('Removed the marker. The fix lasts until the kernel restarts.', { autoClose: SHOWN_MS });
    } else {
      Notification.warning('Nothing was undone: the marked cells were not found.', { autoClose: SHOWN_MS });
    }
  };
  return { label: 'Undo', caption: 'Remove the marker again', callback };
}

function nameOf(cell: Cell): string {
  const count = executionCount(cell.model);
  return count === null ? 'a cell that has no number' : cellName(count);
}
