/** The user's settings, which schema/plugin.json describes. */

import type { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Signal } from '@lumino/signaling';

import { MAGIC } from './marker';

export class Settings {
  readonly changed = new Signal<this, void>(this);
  /** These defaults hold until the user's values have loaded. */
  values = { underline: true, showPortableMark: true, alwaysAsk: false, marker: MAGIC };

  /** Takes the stored values, now and whenever they change. */
  follow(stored: ISettingRegistry.ISettings): void {
    const update = () => {
      this.values = { ...this.values, ...stored.composite };
      this.changed.emit();
    };
    stored.changed.connect(update);
    update();
  }
}
