//! Finds and reads the rule files of a path.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::rules::format::{FileContent, is_ignored, is_test_file};
use crate::rules::{LoadError, Origin, RuleSettings};

/// The most that all the files together may hold.
const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 10_000;
/// In a ConfigMap mount, the link to the current version of every file.
const CONFIGMAP_LINK: &str = "..data";
const DEFAULT_FOLDER: &str = "config";
const DEFAULT_RUNTIME_ROOT: &str = "/srv/runtime_data/current";

/// The file or folder that rules are read from.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub path: PathBuf,
    /// Whether files such as `config.yaml` beside a folder `config` are read too.
    with_siblings: bool,
}

/// The metadata of all the files. It changes whenever one is written, replaced, added or removed.
#[derive(PartialEq, Eq)]
pub(super) struct Snapshot(Result<Vec<(FilePath, Option<FileVersion>)>, LoadError>);

/// A file's inode, length, and change time in seconds and nanoseconds.
type FileVersion = (u64, u64, i64, i64);

/// A file's path as messages show it, and as it is opened. They differ in a ConfigMap mount.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FilePath {
    shown: PathBuf,
    actual: PathBuf,
}

impl Snapshot {
    /// Whether the file at `path` is another one than it was in `earlier`.
    pub fn has_replaced(&self, earlier: &Snapshot, path: &Path) -> bool {
        let inode = |snapshot: &Snapshot| {
            let (_, version) = snapshot.0.as_ref().ok()?.iter().find(|(file, _)| file.shown == path)?;
            version.map(|(inode, ..)| inode)
        };
        inode(self).zip(inode(earlier)).is_some_and(|(now, before)| now != before)
    }
}

impl Location {
    pub fn new(settings: &RuleSettings) -> Location {
        let parts = [&settings.runtime_root, &settings.runtime_subdirectory, &settings.runtime_appdirectory]
            .map(Option::as_deref);
        match (&settings.rules, parts) {
            (Some(path), _) => Location { path: path.clone(), with_siblings: false },
            (None, [None, None, None | Some("")]) => Location { path: DEFAULT_FOLDER.into(), with_siblings: false },
            (None, [root, subdirectory, folder]) => {
                // Go appends a part that starts with a slash, but Rust's paths would restart at the root.
                let below =
                    [subdirectory.unwrap_or(""), folder.unwrap_or(DEFAULT_FOLDER)].map(|part| part.trim_matches('/'));
                let mut path = PathBuf::from(root.unwrap_or(DEFAULT_RUNTIME_ROOT));
                path.extend(below);
                Location { path, with_siblings: settings.runtime_watch_root && !below[1].is_empty() }
            }
        }
    }

    /// Reads the files in the order of their paths. Finding none is an error.
    pub fn read(&self) -> Result<Vec<FileContent>, LoadError> {
        let files = self.read_all_but_tests()?;
        if files.is_empty() {
            let hint = "hidden files, backups and tests (NAME.test.yaml) are not read";
            return Err(LoadError::one(Origin::whole(&self.path), "the folder has no rule files", hint));
        }
        Ok(files)
    }

    fn read_all_but_tests(&self) -> Result<Vec<FileContent>, LoadError> {
        let mut bytes_left = MAX_BYTES;
        let read_one = |FilePath { shown, actual }| {
            let mut bytes = Vec::new();
            File::open(actual)
                .and_then(|file| file.take(bytes_left + 1).read_to_end(&mut bytes))
                .map_err(|error| unreadable(&shown, &error))?;
            bytes_left = bytes_left.checked_sub(bytes.len() as u64).ok_or_else(|| {
                let message = format!("the rule files exceed {} MiB", MAX_BYTES >> 20);
                LoadError::one(Origin::whole(&shown), message, "keep only rule files here; list values under `values`")
            })?;
            Ok(FileContent { path: shown, bytes })
        };
        let mut files = self.list()?.into_iter().map(read_one).collect::<Result<Vec<_>, LoadError>>()?;
        files.retain(|file| !is_test_file(&file.path.to_string_lossy(), &file.bytes));
        Ok(files)
    }

    /// Whether the folder is missing, or has no rule files.
    pub fn has_no_files(&self) -> bool {
        let is_missing = |_| self.path.try_exists().is_ok_and(|exists| !exists);
        self.read_all_but_tests().map_or_else(is_missing, |files| files.is_empty())
    }

    pub fn snapshot(&self) -> Snapshot {
        let with_version = |file: FilePath| {
            let metadata = fs::metadata(&file.actual).ok();
            (file, metadata.map(|metadata| (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())))
        };
        Snapshot(self.list().map(|files| files.into_iter().map(with_version).collect()))
    }

    fn list(&self) -> Result<Vec<FilePath>, LoadError> {
        let mut files = if self.with_siblings { self.siblings() } else { Vec::new() };
        match fs::metadata(&self.path) {
            Ok(metadata) if metadata.is_dir() => list_folder(&self.path, &mut files)?,
            Ok(_) => files.push(FilePath { shown: self.path.clone(), actual: self.path.clone() }),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !files.is_empty() => {}
            Err(error) => return Err(unreadable(&self.path, &error)),
        }
        files.sort();
        Ok(files)
    }

    fn siblings(&self) -> Vec<FilePath> {
        let beside = self.path.parent().and_then(|parent| fs::read_dir(parent).ok());
        let stem = format!("{}.", self.path.file_name().unwrap_or_default().display());
        let is_sibling = |name: &str| name.starts_with(&stem) && !is_ignored(name);
        (beside.into_iter().flatten().flatten())
            .filter(|entry| is_sibling(&entry.file_name().to_string_lossy()) && entry.path().is_file())
            .map(|entry| FilePath { shown: entry.path(), actual: entry.path() })
            .collect()
    }
}

fn list_folder(folder: &Path, files: &mut Vec<FilePath>) -> Result<(), LoadError> {
    // The link is resolved once, so that a ConfigMap update cannot mix files of two versions.
    if let Ok(version) = folder.join(CONFIGMAP_LINK).canonicalize() {
        walk(&version, folder, files)?;
    }
    walk(folder, folder, files)
}

fn walk(root: &Path, shown_root: &Path, files: &mut Vec<FilePath>) -> Result<(), LoadError> {
    let wanted = |entry: &walkdir::DirEntry| {
        let links_to_version = || {
            entry.path_is_symlink() && fs::read_link(entry.path()).is_ok_and(|link| link.starts_with(CONFIGMAP_LINK))
        };
        let left_out = is_ignored(&entry.file_name().to_string_lossy()) || entry.depth() == 1 && links_to_version();
        entry.depth() == 0 || !left_out
    };
    for entry in WalkDir::new(root).into_iter().filter_entry(wanted) {
        let actual = entry.map_err(|error| unreadable(shown_root, &error))?.into_path();
        let shown = shown_root.join(actual.strip_prefix(root).unwrap_or(&actual));
        if fs::metadata(&actual).map_err(|error| unreadable(&shown, &error))?.is_file() {
            files.push(FilePath { shown, actual });
        }
        if files.len() > MAX_FILES {
            let message = format!("the folder has more than {MAX_FILES} files");
            return Err(LoadError::one(Origin::whole(shown_root), message, "name a folder that holds only rule files"));
        }
    }
    Ok(())
}

fn unreadable(path: &Path, error: &dyn std::fmt::Display) -> LoadError {
    let hint = "rules come from --rules (RULES), else RUNTIME_ROOT/RUNTIME_SUBDIRECTORY/config, else ./config";
    LoadError::one(Origin::whole(path), format!("cannot be read: {error}"), hint)
}
