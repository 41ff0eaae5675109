import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel } from '@jupyterlab/services';
import type { IDisposable } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';

import { wasIssued } from './kernel';

/** Knows which of a notebook's diagnostics the running kernel issued. The rest were saved, or outlived a restart. */
export class Provenance implements IDisposable {
  readonly changed = new Signal<this, void>(this);
  isDisposed = false;
  private readonly states = new Map<string, 'live' | 'stale' | 'asking'>();

  constructor(private readonly session: ISessionContext) {
    session.statusChanged.connect(this.onStatus, this);
    session.kernelChanged.connect(this.onKernel, this);
  }

  /** False until the kernel has answered, which a busy one does late. `changed` tells when it has. */
  isStale(id: string): boolean {
    if (!this.states.has(id)) {
      void this.find(id);
    }
    return this.states.get(id) === 'stale';
  }

  noteArrival(id: string): void {
    this.states.set(id, 'live');
  }

  dispose(): void {
    this.isDisposed = true;
    Signal.clearData(this);
  }

  private async find(id: string): Promise<void> {
    if (!this.states.has(id)) {
      this.states.set(id, 'asking');
    }
    await this.session.ready;
    const kernel = this.session.session?.kernel;
    const isLive = !this.isDisposed && (await wasIssued(this.session, id));
    if (kernel === this.session.session?.kernel) {
      this.states.set(id, isLive ? 'live' : 'stale');
      this.changed.emit();
    }
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this.states.forEach((_state, id) => this.states.set(id, 'stale'));
      this.changed.emit();
    }
  }

  private onKernel(): void {
    this.states.forEach((_state, id) => void this.find(id));
  }
}
