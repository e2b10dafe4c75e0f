//! The durable half of the local store: every SQL statement.

use std::ops::Range;

use fanfold_common::ids::{Digest, Path, RunId, RunKey};
use fanfold_common::limits::READ_BYTES;
use fanfold_common::records::{RunUpdate, Submitted};
use fanfold_common::run::{Bundle, Controls, Page, RowResult, Run, Spec};
use fanfold_common::slot::{Slot, SlotAddress};
use fanfold_common::{Json, encode};
use rusqlite::types::Assign;
use rusqlite::{Connection, Params, Row, ToSql, params};

use crate::{Result, StoreError, decode, decode_run};

pub struct Tables<'a>(pub &'a Connection);

impl Tables<'_> {
    fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.0.prepare_cached(sql)?.execute(params)?)
    }

    fn select<T>(&self, sql: &str, params: impl Params, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.0.prepare_cached(sql)?.query_and_then(params, read)?.collect()
    }

    /// Stops once the first column has filled one read. Also returns whether it came to the end.
    fn select_some<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<(Vec<T>, bool)> {
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        let mut values = Vec::new();
        let mut bytes = 0;
        while bytes < READ_BYTES
            && let Some(row) = rows.next()?
        {
            bytes += blob(row, 0)?.len();
            values.push(read(row)?);
        }
        Ok((values, bytes < READ_BYTES))
    }

    pub fn upload(&self, run: RunKey, first: usize, rows: &[Json]) -> Result<()> {
        let mut insert = self.0.prepare_cached("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?)")?;
        for (input, row) in rows.iter().zip(first as i64..) {
            insert.execute(params![Key(run), row, input.get().as_bytes()])?;
        }
        Ok(())
    }

    pub fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()> {
        let add = |(key, json): &(Digest, Json)| {
            self.execute(
                "INSERT INTO stock VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET result = excluded.result",
                params![Key(run), key.hex().as_str(), json.get().as_bytes()],
            )
            .map(drop)
        };
        results.iter().try_for_each(add)
    }

    pub fn replace_cached(&self, run: RunKey, entries: &[(Digest, Option<Json>)]) -> Result<()> {
        let delete = "DELETE FROM stock WHERE run = ? AND key = ?";
        entries.iter().try_for_each(|(key, entry)| match entry {
            Some(entry) => self.cache(run, &[(*key, entry.clone())]),
            None => self.execute(delete, params![Key(run), key.hex().as_str()]).map(drop),
        })
    }

    pub fn cached(&self, run: RunKey, key: Digest) -> Result<Option<Json>> {
        Ok(self
            .select(
                "SELECT result FROM stock WHERE run = ? AND key = ?",
                params![Key(run), key.hex().as_str()],
                |row| decode(blob(row, 0)?),
            )?
            .pop())
    }

    pub fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)> {
        let sql =
            "SELECT rowid, key, result FROM stock NOT INDEXED WHERE run = ? AND rowid > ? ORDER BY rowid LIMIT 4096";
        let read = |row: &Row| {
            let key = row.get::<_, String>(1)?.parse().map_err(|_| StoreError::Unreadable("a malformed key".into()))?;
            Ok((row.get::<_, i64>(0)? as u64, (key, decode(blob(row, 2)?)?)))
        };
        let (places, results): (Vec<u64>, _) =
            self.select(sql, params![Key(run), cursor as i64], read)?.into_iter().unzip();
        Ok((places.last().copied().unwrap_or(0), results))
    }

    pub fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, last_rows: &[Json]) -> Result<Submitted> {
        if let Some(owner) = self.run(&spec.id)? {
            return Ok(if owner.spec.key == spec.key { Submitted::Created } else { Submitted::IdTaken });
        }
        self.upload(spec.key, spec.rows - last_rows.len(), last_rows)?;
        let stored =
            self.select("SELECT count(*) FROM inputs WHERE run = ?", [Key(spec.key)], |row| Ok(row.get::<_, i64>(0)?))?;
        if stored != [spec.rows as i64] {
            return Err(StoreError::Refused(
                "part of the input was not stored; nothing ran, so submit it again".into(),
            ));
        }
        self.execute("INSERT INTO bundles VALUES (?, ?)", params![Key(spec.key), bundle.get().as_bytes()])?;
        let run = params![spec.id.as_str(), Key(spec.key), controls.revision, encode(spec), encode(controls)];
        self.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, NULL)", run)?;
        Ok(Submitted::Created)
    }

    pub fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool> {
        let change = params![controls.revision, encode(controls), Key(run.spec.key), run.controls.revision];
        Ok(self.execute("UPDATE runs SET revision = ?, controls = ? WHERE run = ? AND revision = ?", change)? == 1)
    }

    pub fn erase(&self, run: &Run) -> Result<bool> {
        let seen = params![Key(run.spec.key), run.controls.revision];
        let erased = self.execute("DELETE FROM runs WHERE run = ? AND revision = ?", seen)? == 1;
        if erased {
            self.discard(run.spec.key)?;
        }
        Ok(erased)
    }

    pub fn discard(&self, run: RunKey) -> Result<()> {
        for table in ["bundles", "inputs", "stock", "slots", "results", "events"] {
            self.execute(&format!("DELETE FROM {table} WHERE run = ?"), [Key(run)])?;
        }
        Ok(())
    }

    pub fn fill<'s>(&self, fills: impl IntoIterator<Item = &'s (SlotAddress, Slot)>) -> Result<()> {
        let mut fill =
            self.0.prepare_cached("INSERT OR REPLACE INTO slots SELECT run, ?, ?, ? FROM bundles WHERE run = ?")?;
        for (address, slot) in fills {
            fill.execute(params![address.page.0 as i64, address.path.as_str(), encode(slot), Key(address.run)])?;
        }
        Ok(())
    }

    pub fn has_run(&self, run: RunKey) -> Result<bool> {
        Ok(!self.select("SELECT 1 FROM bundles WHERE run = ?", [Key(run)], |_| Ok(()))?.is_empty())
    }

    pub fn update(&self, update: &RunUpdate) -> Result<()> {
        let run = update.key;
        self.fill(&update.slots)?;
        let mut record = self.0.prepare_cached("INSERT OR REPLACE INTO results VALUES (?, ?, ?)")?;
        for (row, result) in &update.results {
            record.execute(params![Key(run), *row as i64, encode(result)])?;
        }
        self.replace_cached(run, &update.cache)?;
        if update.clear_events {
            self.execute("DELETE FROM events WHERE run = ?", [Key(run)])?;
        }
        if !update.events.is_empty() {
            let append = "INSERT INTO events SELECT ?1, coalesce(max(chunk) + 1, 0), ?2 FROM events WHERE run = ?1";
            self.execute(append, params![Key(run), update.events])?;
        }
        if let Some(status) = &update.status {
            self.execute("UPDATE runs SET status = ? WHERE id = ?", params![encode(status), update.id.as_str()])?;
        }
        Ok(())
    }

    pub fn run(&self, id: &RunId) -> Result<Option<Run>> {
        Ok(self.select("SELECT spec, controls, status FROM runs WHERE id = ?", [id.as_str()], read_run)?.pop())
    }

    pub fn runs(&self) -> Result<Vec<Run>> {
        self.select("SELECT spec, controls, status FROM runs", [], read_run)
    }

    pub fn run_ids(&self, wanted: impl Fn(&Run) -> bool) -> Result<Vec<RunId>> {
        Ok(self.runs()?.into_iter().filter(wanted).map(|run| run.spec.id).collect())
    }

    pub fn bundle(&self, run: RunKey) -> Result<Option<Bundle>> {
        Ok(self.select("SELECT bundle FROM bundles WHERE run = ?", [Key(run)], |row| decode(blob(row, 0)?))?.pop())
    }

    pub fn some_inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        let sql = "SELECT input FROM inputs WHERE run = ? AND row >= ? AND row < ? ORDER BY row";
        let range = params![Key(run), rows.start as i64, rows.end as i64];
        Ok(self.select_some(sql, range, |row| decode(blob(row, 0)?))?.0)
    }

    pub fn some_results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        let sql = "SELECT result, row FROM results WHERE run = ? AND row >= ? AND row < ? ORDER BY row";
        let read = |row: &Row| Ok((row.get::<_, i64>(1)? as usize, decode(blob(row, 0)?)?));
        let (found, is_all) = self.select_some(sql, params![Key(run), rows.start as i64, rows.end as i64], read)?;
        let end = found.last().filter(|_| !is_all).map_or(rows.end, |(last, _)| last + 1);
        let mut results = vec![None; end - rows.start];
        for (row, result) in found {
            results[row - rows.start] = Some(result);
        }
        Ok(results)
    }

    pub fn slot_paths(&self, run: RunKey, page: Page) -> Result<Vec<Path>> {
        let read = |row: &Row| Ok(row.get::<_, String>(0)?.as_str().into());
        self.select("SELECT path FROM slots WHERE run = ? AND page = ?", params![Key(run), page.0 as i64], read)
    }

    pub fn some_slots(&self, run: RunKey, page: Page, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        let mut slots = Vec::new();
        let mut bytes = 0;
        while let Some(path) = paths.get(slots.len()).filter(|_| bytes < READ_BYTES) {
            bytes += slots.push_mut(self.slot(run, page, path)?).as_ref().map_or(0, Slot::result_bytes);
        }
        Ok(slots)
    }

    pub fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        paths.iter().map(|path| self.slot(run, Page::of_item(path), path)).collect()
    }

    fn slot(&self, run: RunKey, page: Page, path: &Path) -> Result<Option<Slot>> {
        let sql = "SELECT slot FROM slots WHERE run = ? AND page = ? AND path = ?";
        Ok(self.select(sql, params![Key(run), page.0 as i64, path.as_str()], |row| decode(blob(row, 0)?))?.pop())
    }

    pub fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>> {
        let sql = "SELECT lines FROM events WHERE run = ? AND chunk >= ? ORDER BY chunk";
        Ok(self.select_some(sql, params![Key(run), first as i64], |row| Ok(row.get(0)?))?.0)
    }

    /// Changes whenever another process has written to the file.
    pub fn foreign_version(&self) -> Result<i64> {
        Ok(self.0.pragma_query_value(None, "data_version", |row| row.get(0))?)
    }
}

fn blob<'r>(row: &'r Row, column: usize) -> Result<&'r [u8]> {
    row.get_ref(column)?.as_blob().map_err(|error| StoreError::Unreadable(error.to_string()))
}

fn read_run(row: &Row) -> Result<Run> {
    decode_run(blob(row, 0)?, blob(row, 1)?, row.get::<_, Option<Vec<u8>>>(2)?.as_deref())
}

struct Key(RunKey);

impl ToSql for Key {
    fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
        self.0.hex().as_str().to_sql(parameter)
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Refused(format!("cannot use the run's file under `state_dir`: {error}"))
    }
}
