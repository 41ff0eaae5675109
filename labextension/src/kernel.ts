/** Questions to the kernel. nbsafe/notebook/frontend.py answers them. */

import type { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage } from '@jupyterlab/services';
import { UUID } from '@lumino/coreutils';

import { type Diagnostic, readDiagnostic } from './diagnostic';

const COMM_TARGET = 'nbsafe';

export interface CellSummary {
  source: string;
  module: string | null;
  definitions: string[];
  globals: { name: string; size: string }[];
}

/** The kernel's own copy of a diagnostic, or null if this kernel did not issue it. */
export async function confirmDiagnostic(session: ISessionContext, id: string): Promise<Diagnostic | null> {
  return readDiagnostic(await ask(session, { about: 'diagnostic', id }));
}

/** What the last run of a cell made, or null if it has not run as a portable cell in this kernel. */
export async function summarizeCell(session: ISessionContext, id: string): Promise<CellSummary | null> {
  return (await ask(session, { about: 'cell', id })) as CellSummary | null;
}

/**
 * Waits while the kernel is busy. Gives null if there is no kernel, nbsafe is not loaded, or the kernel restarts.
 *
 * The messages are made by hand because `createComm` starts a subshell, which would answer on another thread, and is
 * refused on all but the first connection to a kernel.
 */
async function ask(session: ISessionContext, data: Record<string, string>): Promise<unknown> {
  const kernel = session.session?.kernel;
  if (!kernel) {
    return null;
  }
  const envelope = { channel: 'shell', session: kernel.clientId, username: kernel.username } as const;
  const comm_id = UUID.uuid4();
  let answer: unknown = null;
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
    return null;
  }
  return answer;
}
