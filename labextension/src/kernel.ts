/** Questions to the kernel. nbsafe/notebook/frontend.py answers them. */

import type { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage } from '@jupyterlab/services';
import { UUID } from '@lumino/coreutils';

import type { CellReference } from './diagnostic';

const COMM_TARGET = 'nbsafe';

export interface CellSummary {
  source: string;
  module: string | null;
  definitions: string[];
  globals: { name: string; size: string }[];
  /** Whole sentences: that the cell failed, or that a later one took a name. */
  remarks?: string[];
}

/** A statement that the kernel ran, and the cell that held it then. */
export interface Statement extends CellReference {
  name: string;
  source: string;
}

/** What the fix for a warning comes to. */
export interface Proposal {
  /** Why it cannot be done. Nothing has been changed. */
  refusal: string | null;
  names: string[];
  statements: Statement[];
  /** Names that have been given to a newer definition since the warning. */
  redefined: { name: string; count: number | null }[];
  rerun: (CellReference & { source: string; call: string }) | null;
  /** Why running the warned cell again is not enough, and what to do first. */
  obstacle: string | null;
}

export async function wasIssued(session: ISessionContext, id: string): Promise<boolean> {
  return Boolean(await ask(session, { about: 'diagnostic', id }));
}

/** Changes nothing. Null if this kernel did not issue the warning. */
export async function proposeFix(session: ISessionContext, id: string): Promise<Proposal | null> {
  return ((await ask(session, { about: 'fix', id })) ?? null) as Proposal | null;
}

/** Makes the warning's definitions portable where they stand, and says what that came to. */
export async function addInPlace(session: ISessionContext, id: string): Promise<Proposal | null> {
  return ((await ask(session, { about: 'adding', id })) ?? null) as Proposal | null;
}

/** What the last run of a cell made. Null if nothing of it is portable in this kernel; undefined without an answer. */
export async function summarizeCell(session: ISessionContext, id: string): Promise<CellSummary | null | undefined> {
  return (await ask(session, { about: 'cell', id })) as CellSummary | null | undefined;
}

/**
 * Waits while the kernel is busy. Gives undefined if there is no kernel, nbsafe is not loaded, or the kernel restarts.
 *
 * The messages are made by hand because `createComm` starts a subshell, which would answer on another thread, and is
 * refused on all but the first connection to a kernel.
 */
async function ask(session: ISessionContext, data: Record<string, string>): Promise<unknown> {
  const kernel = session.session?.kernel;
  if (!kernel) {
    return undefined;
  }
  const envelope = { channel: 'shell', session: kernel.clientId, username: kernel.username } as const;
  const comm_id = UUID.uuid4();
  let answer: unknown;
  try {
    const opening = KernelMessage.createMessage<KernelMessage.ICommOpenMsg<'shell'>>({
      ...envelope,
      msgType: 'comm_open',
      content: { comm_id, target_name: COMM_TARGET, data }
    });
    const future = kernel.sendShellMessage(opening, false);
    future.onIOPub = message => {
      if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === comm_id) {
        answer = message.content.data.answer ?? null;
        const closing = KernelMessage.createMessage<KernelMessage.ICommCloseMsg<'shell'>>({
          ...envelope,
          msgType: 'comm_close',
          content: { comm_id, data: {} }
        });
        kernel.sendShellMessage(closing, false);
      }
    };
    await future.done;
  } catch {
    return undefined;
  }
  return answer;
}
