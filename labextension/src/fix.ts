/** "Make portable and rerun": adds the definitions in place, marks their cells, and runs the warned cell alone. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import type { Cell, ICodeCellModel } from '@jupyterlab/cells';
import { Widget } from '@lumino/widgets';

import type { Host } from './card';
import { cellName, executionCount, run } from './cells';
import { diagnosticsIn } from './diagnostic';
import { element, listed, plain, prose, quoted } from './dom';
import { addInPlace, type Proposal, proposeFix } from './kernel';
import { addMarker } from './marker';
import { type Plan, planFix } from './plan';
import { undoAction } from './undo';

export const FIX_LABEL = 'Make portable and rerun';

const NOT_FROM_THIS_KERNEL = 'This message did not come from the running kernel. Run the cell again to get the fix.';
const SUCCESS_SHOWN_MS = 10_000;

/**
 * Takes only an id, since nothing else in an output can be trusted: what is done comes from the kernel.
 * `proceed` is called when the kernel has answered, and can still call the fix off. `say` writes on the card.
 */
export async function applyFix(
  host: Host,
  id: string,
  proceed: () => boolean,
  say: (text: string) => void
): Promise<void> {
  const { content, sessionContext } = host.panel;
  const isPossible = (proposal: Proposal | null): proposal is Proposal => {
    say(proposal ? (proposal.refusal ?? '') : NOT_FROM_THIS_KERNEL);
    return proposal !== null && !proposal.refusal;
  };
  const proposal = await proposeFix(sessionContext, id);
  if (!proceed() || !isPossible(proposal)) {
    return;
  }
  const plan = planFix(content, id, proposal);
  if ((plan.surprises.length || host.settings.values.alwaysAsk) && !(await agreeTo(plan, proposal))) {
    return;
  }
  const added = await addInPlace(sessionContext, id);
  if (isPossible(added)) {
    // Planned again because a collaborator can change the notebook while the dialog is open.
    await markAndRerun(host, planFix(content, id, added), added, say);
  }
}

async function agreeTo({ mark, rerun, surprises }: Plan, { names }: Proposal): Promise<boolean> {
  const steps = [
    `makes ${quoted(names)} portable`,
    ...(mark.length ? [`marks ${named(mark)}`] : []),
    rerun ? `runs only ${named([rerun])}` : 'runs nothing'
  ];
  const paragraphs = [...surprises, `This ${listed(steps)}.`].map(text => element('p', '', prose(text)));
  const label = rerun ? FIX_LABEL : 'Make portable';
  const { button } = await showDialog({
    title: `${label}?`,
    body: new Widget({ node: element('div', 'nbsafe-dialog', ...paragraphs) }),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label })]
  });
  return button.accept;
}

/** The edit may be off screen, and the card goes when its cell runs, so a notification says what happened. */
async function markAndRerun(
  host: Host,
  { mark, rerun }: Plan,
  { names, obstacle }: Proposal,
  say: (text: string) => void
): Promise<void> {
  const marked = mark.filter(cell => markAsRun(cell, host.settings.values.marker));
  const next = obstacle ?? 'Now run this cell again.';
  const onUndo = () => say(`Unmarked again. Workers can use ${quoted(names)} until the kernel restarts. ${next}`);
  const actions = marked.length ? [undoAction(host, marked, onUndo)] : [];
  // A notification shows 140 characters at most.
  const what = names.join().length > 40 ? `${names.length} definitions` : plain(quoted(names));
  const count = marked.length === 1 ? '1 cell' : `${marked.length} cells`;
  const done = `Made ${what} portable${marked.length ? ` and marked ${count}` : ''}`;
  if (!rerun) {
    say(`Made ${quoted(names)} portable. ${next}`);
    Notification.info(`${done}. Nothing was run.`, { autoClose: SUCCESS_SHOWN_MS, actions });
    return;
  }
  const waiting = Notification.emit(`${done}. Running the cell…`, 'in-progress', { autoClose: false, actions });
  const hasEnded = await run(host.panel, rerun).catch(() => false);
  Notification.dismiss(waiting);
  if (rerun.isDisposed) {
    Notification.info(`${done}.`, { autoClose: SUCCESS_SHOWN_MS, actions });
  } else if (hasEnded && diagnosticsIn(rerun.model).every(({ severity }) => severity === 'note')) {
    Notification.success(`${done}.`, { autoClose: SUCCESS_SHOWN_MS, actions });
  } else {
    const outcome = hasEnded ? 'still warns' : 'did not run to its end';
    Notification.warning(`${done}, but the cell ${outcome}. See its output.`, { autoClose: false, actions });
  }
}

/** JupyterLab would flag the cell as edited, and so invite the very rerun that the fix avoids. */
function markAsRun({ model }: Cell, marker: string): boolean {
  const wasDirty = (model as ICodeCellModel).isDirty;
  const isChanged = addMarker(model, marker);
  if (isChanged && !wasDirty) {
    Reflect.set(model, 'isDirty', false); // does nothing where JupyterLab has no such setter
  }
  return isChanged;
}

function named(cells: Cell[]): string {
  const counts = cells.map(cell => executionCount(cell.model));
  return listed(counts.map(count => (count === null ? 'a cell that has no number' : cellName(count))));
}
