import type { ISessionContext } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel } from '@jupyterlab/services';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { button } from './dom';
import { applyFix, FIX_LABEL, NOT_FROM_THIS_KERNEL } from './fix';
import type { Settings } from './settings';

/** The button of a card. While the fix waits for a busy kernel, the same button calls it off. */
export class FixButton implements IDisposable {
  readonly node = button('nbsafe-fix', FIX_LABEL, () => void this.onClick());
  isDisposed = false;
  private attempt: { canCancel: boolean } | null = null;

  constructor(
    private readonly panel: NotebookPanel,
    private readonly settings: Settings,
    private readonly id: string,
    private readonly say: (text: string) => void
  ) {
    panel.sessionContext.statusChanged.connect(this.onKernelStatus, this);
  }

  dispose(): void {
    this.isDisposed = true;
    this.attempt = null;
    Signal.clearData(this);
  }

  private async onClick(): Promise<void> {
    if (this.attempt) {
      if (this.attempt.canCancel) {
        this.finish('');
      }
      return;
    }
    const attempt = (this.attempt = { canCancel: this.panel.sessionContext.kernelDisplayStatus !== 'idle' });
    if (attempt.canCancel) {
      this.node.textContent = 'Cancel the fix';
      this.say('Waiting for the kernel. If a cell is running, interrupt it to start the fix now.');
    }
    const outcome = await applyFix(this.panel, this.id, this.settings, () => {
      if (this.attempt !== attempt) {
        return false;
      }
      attempt.canCancel = false;
      this.show('');
      return true;
    }).catch((error: unknown) => `The fix failed: ${String(error)}`);
    if (this.attempt === attempt) {
      this.finish(outcome);
    }
  }

  private onKernelStatus(_: ISessionContext, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this.finish(NOT_FROM_THIS_KERNEL);
      this.node.disabled = true;
    }
  }

  private finish(outcome: string): void {
    this.attempt = null;
    this.show(outcome);
  }

  private show(status: string): void {
    this.node.textContent = FIX_LABEL;
    this.say(status);
  }
}
