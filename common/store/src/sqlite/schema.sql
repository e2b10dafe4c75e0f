CREATE TABLE IF NOT EXISTS runs (
    id TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    revision INTEGER NOT NULL,
    spec BLOB NOT NULL,
    controls BLOB NOT NULL,
    status BLOB
) WITHOUT ROWID;
-- A run's bundle exists exactly as long as the run does, so writes check for it.
CREATE TABLE IF NOT EXISTS bundles (run TEXT PRIMARY KEY, bundle BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS inputs (run TEXT, row INTEGER, input BLOB NOT NULL, PRIMARY KEY (run, row));
CREATE TABLE IF NOT EXISTS slots (run TEXT, page INTEGER, path TEXT, slot BLOB NOT NULL, PRIMARY KEY (run, page, path));
CREATE TABLE IF NOT EXISTS results (run TEXT, row INTEGER, result BLOB NOT NULL, PRIMARY KEY (run, row));
CREATE TABLE IF NOT EXISTS stock (run TEXT, key TEXT, result BLOB NOT NULL, PRIMARY KEY (run, key));
CREATE TABLE IF NOT EXISTS events (run TEXT, chunk INTEGER, lines BLOB NOT NULL, PRIMARY KEY (run, chunk));
