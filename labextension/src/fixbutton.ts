/** A card's button, which starts the fix. While the fix waits for a busy kernel, the same button calls it off. */

import type { IDisposable } from '@lumino/disposable';

import { button } from './dom';
import { applyFix, FIX_LABEL } from './fix';
import type { Host } from './host';

const WAITING = 'Waiting for the kernel. If a cell is running, interrupt it to start the fix now.';

export class FixButton implements IDisposable {
  readonly node = button('nbsafe-fix', FIX_LABEL, () => this.onClick());
  isDisposed = false;
  /** The fix that is under way. One that finds something else here has been called off. */
  private attempt: { canCancel: boolean } | null = null;

  constructor(
    private readonly host: Host,
    private readonly id: string,
    private readonly writeOnCard: (text: string) => void
  ) {}

  dispose(): void {
    this.isDisposed = true;
    this.attempt = null;
  }

  private onClick(): void {
    if (!this.attempt) {
      void this.start();
    } else if (this.attempt.canCancel) {
      this.attempt = null;
      this.show(FIX_LABEL, '');
    }
  }

  private async start(): Promise<void> {
    const { content, sessionContext } = this.host.panel;
    const attempt = { canCancel: sessionContext.kernelDisplayStatus !== 'idle' };
    this.attempt = attempt;
    if (attempt.canCancel) {
      this.show('Cancel the fix', WAITING);
    }
    const say = (text: string) => this.show(FIX_LABEL, text);
    const mayProceed = () => {
      attempt.canCancel = false;
      return this.attempt === attempt;
    };
    const cell = content.widgets.find(({ node }) => node.contains(this.node));
    try {
      await applyFix(this.host, { id: this.id, cell, mayProceed, say });
    } catch (error) {
      say(`The fix failed: ${String(error)}`);
    }
    if (this.attempt === attempt) {
      this.attempt = null;
    }
  }

  private show(label: string, status: string): void {
    if (!this.isDisposed) {
      this.node.textContent = label;
      this.writeOnCard(status);
    }
  }
}
