/** What the cards, the fix and the cells' decorations need of the notebook that they are in. */

import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';

import type { Provenance } from './provenance';
import type { Settings } from './settings';

export interface Host {
  panel: NotebookPanel;
  /** Finds the notebook again after its tab was closed and reopened. */
  tracker: INotebookTracker;
  settings: Settings;
  provenance: Provenance;
}
