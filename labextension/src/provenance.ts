/**
 * Which of a notebook's diagnostics the running kernel issued.
 *
 * The others were saved with the file or outlived a restart. Their cell numbers mean other cells by now, and the
 * kernel knows no fix for them.
 */

import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel } from '@jupyterlab/services';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { wasIssued } from './kernel';

/** A diagnostic is `unconfirmed` until the kernel answers, which a busy kernel does only when its cell ends. */
export type Standing = 'live' | 'stale' | 'unconfirmed';

export class Provenance implements IDisposable {
  readonly changed = new Signal<this, void>(this);
  isDisposed = false;
  private readonly standings = new Map<string, Standing>();

  constructor(private readonly session: ISessionContext) {
    session.statusChanged.connect(this.onStatusChanged, this);
    session.kernelChanged.connect(this.onKernelChanged, this);
  }

  /** What is known of a diagnostic. The kernel is asked about a new one, and `changed` tells when it has answered. */
  standingOf(id: string): Standing {
    if (!this.standings.has(id)) {
      void this.confirm(id);
    }
    return this.standings.get(id) ?? 'unconfirmed';
  }

  /** A diagnostic that is seen to come from the kernel needs no confirmation. */
  noteArrival(id: string): void {
    this.set(id, 'live');
  }

  dispose(): void {
    this.isDisposed = true;
    Signal.clearData(this);
  }

  private set(id: string, standing: Standing): void {
    this.standings.set(id, standing);
    this.changed.emit();
  }

  private async confirm(id: string): Promise<void> {
    this.standings.set(id, 'unconfirmed');
    await this.session.ready;
    const kernel = this.session.session?.kernel;
    const isLive = !this.isDisposed && (await wasIssued(this.session, id));
    if (kernel === this.session.session?.kernel) {
      this.set(id, isLive ? 'live' : 'stale');
    }
  }

  private onStatusChanged(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this.standings.forEach((_standing, id) => this.standings.set(id, 'stale'));
      this.changed.emit();
    }
  }

  private onKernelChanged(): void {
    this.standings.forEach((_standing, id) => void this.confirm(id));
    this.changed.emit();
  }
}
