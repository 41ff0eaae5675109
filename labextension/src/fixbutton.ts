import type { IDisposable } from '@lumino/disposable';

import type { Host } from './card';
import { button } from './dom';
import { applyFix, FIX_LABEL } from './fix';

/** The button of a card. While the fix waits for a busy kernel, the same button calls it off. */
export class FixButton implements IDisposable {
  readonly node = button('nbsafe-fix', FIX_LABEL, () => void this.onClick());
  isDisposed = false;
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

  private async onClick(): Promise<void> {
    if (this.attempt) {
      if (this.attempt.canCancel) {
        this.attempt = null;
        this.show(FIX_LABEL, '');
      }
      return;
    }
    const attempt = (this.attempt = { canCancel: this.host.panel.sessionContext.kernelDisplayStatus !== 'idle' });
    if (attempt.canCancel) {
      this.show('Cancel the fix', 'Waiting for the kernel. If a cell is running, interrupt it to start the fix now.');
    }
    const proceed = () => {
      attempt.canCancel = false;
      return this.attempt === attempt;
    };
    const say = (text: string) => this.show(FIX_LABEL, text);
    await applyFix(this.host, this.id, proceed, say).catch((error: unknown) => say(`The fix failed: ${String(error)}`));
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
