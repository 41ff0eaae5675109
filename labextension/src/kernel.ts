/** The extension's messages to the kernel, and the types of the answers. nbsafe/notebook/frontend.py answers them. */

import type { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage } from '@jupyterlab/services';
import { UUID } from '@lumino/coreutils';

import type { CellReference } from './diagnostic';

const COMM_TARGET = 'nbsafe';

/** What a portable cell's tooltip shows. */
export interface CellSummary {
  /** One sentence: what workers get from this cell. */
  status: string;
  module: string | null;
  definitions: string[];
  globals: { name: string; size: string }[];
  /** Sentences: that the cell failed or was edited, or that a later one took a name. */
  remarks: string[];
}

/** A statement that the kernel ran, and the cell that held it then. */
export interface Statement extends CellReference {
  /** Empty if it defines no name, as for a lambda in a call. */
  name: string;
  source: string;
}

/** The cell that showed a warning, as it ran. `call` is a line by which to know it after a split. */
export interface WarnedCell extends CellReference {
  source: string;
  call: string;
}

/** What the fix for a cell's warnings comes to. */
export interface Proposal {
  /** Why it cannot be done. Nothing has been changed, and the other fields are missing. */
  refusal: string | null;
  /** What becomes portable. Empty if marking the warned cell is all that it takes. */
  names: string[];
  /** The statements whose cells need the marker. */
  statements: Statement[];
  /** Sentences that the user must agree to first, such as that the rerun would repeat `X /= 255`. */
  questions: string[];
  rerun: WarnedCell | null;
  /** Why running the warned cell again is not enough, and what to do first. */
  obstacle: string | null;
}

/** Whether the running kernel issued the diagnostic with this id. */
export async function wasIssued(session: ISessionContext, id: string): Promise<boolean> {
  return Boolean(await ask(session, { about: 'diagnostic', id }));
}

/** What fixing these diagnostics would come to. It changes nothing. Null if this kernel did not issue the first. */
export async function proposeFix(session: ISessionContext, ids: string[]): Promise<Proposal | null> {
  return ((await ask(session, { about: 'fix', ids })) ?? null) as Proposal | null;
}

/** Makes the diagnostics' definitions portable where they stand, and says what that came to. */
export async function addInPlace(session: ISessionContext, ids: string[]): Promise<Proposal | null> {
  return ((await ask(session, { about: 'adding', ids })) ?? null) as Proposal | null;
}

/** What workers get from the cell with this id and text. Null if there was no answer. */
export async function summarizeCell(session: ISessionContext, id: string, source: string): Promise<CellSummary | null> {
  return ((await ask(session, { about: 'cell', id, source })) ?? null) as CellSummary | null;
}

/** Says that a cell got or lost its marker without being run, so that tracebacks can give the editor's lines. */
export function reportMarker(session: ISessionContext, id: string, source: string): void {
  void ask(session, { about: 'marker', id, source });
}

/**
 * Opens a comm with the question, takes the one message in answer, and closes the comm.
 *
 * It waits while the kernel is busy. It gives undefined if there is no kernel, nbsafe is not loaded, or the kernel
 * restarts. The messages are made by hand because `createComm` starts a subshell, which would answer on another thread,
 * and is refused on all but the first connection to a kernel.
 */
async function ask(session: ISessionContext, data: Record<string, string | string[]>): Promise<unknown> {
  const kernel = session.session?.kernel;
  if (!kernel) {
    return undefined;
  }
  const envelope = { channel: 'shell', session: kernel.clientId, username: kernel.username } as const;
  const comm_id = UUID.uuid4();
  const opening = KernelMessage.createMessage<KernelMessage.ICommOpenMsg<'shell'>>({
    ...envelope,
    msgType: 'comm_open',
    content: { comm_id, target_name: COMM_TARGET, data }
  });
  const closing = KernelMessage.createMessage<KernelMessage.ICommCloseMsg<'shell'>>({
    ...envelope,
    msgType: 'comm_close',
    content: { comm_id, data: {} }
  });
  let answer: unknown;
  try {
    const future = kernel.sendShellMessage(opening, false);
    future.onIOPub = message => {
      if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === comm_id) {
        answer = message.content.data.answer;
        kernel.sendShellMessage(closing, false);
      }
    };
    await future.done;
  } catch {
    return undefined;
  }
  return answer;
}
