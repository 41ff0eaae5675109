/** The Undo of the fix's notification, which can outlive the notebook's tab. */

import { Notification } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';

import type { Host } from './card';
import { modelsOf } from './cells';
import { markerOf, removeMarker } from './marker';

const SHOWN_MS = 8_000;

/** Takes the markers out again, and always says what it did. What the kernel has made portable stays so. */
export function undoAction({ panel, tracker }: Host, cells: Cell[], onUndo: () => void): Notification.IAction {
  const ids = cells.map(cell => cell.model.id);
  const { context } = panel;
  let { path } = context;
  context.pathChanged.connect((_, renamed) => (path = renamed));

  const callback = (event: MouseEvent) => {
    const open = tracker.find(each => each.context.path === path);
    if (!open) {
      event.preventDefault(); // the notification stays, for when the notebook is open again
      Notification.warning('That notebook is closed. Open it, and click Undo again.', { autoClose: SHOWN_MS });
      return;
    }
    const marked = modelsOf(open.content).filter(cell => ids.includes(cell.id) && markerOf(cell));
    marked.forEach(removeMarker);
    if (marked.length) {
      onUndo();
      Notification.info('Removed the marker. The fix lasts until the kernel restarts.', { autoClose: SHOWN_MS });
    } else {
      Notification.warning('Nothing was undone: the marked cells were not found.', { autoClose: SHOWN_MS });
    }
  };
  return { label: 'Undo', caption: 'Remove the marker again', callback };
}
