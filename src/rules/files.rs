//! Finds and reads the rule files of a path.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::finding::{LoadError, Origin};

/// Of all the files together.
const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 10_000;
/// In a ConfigMap mount, the link to the current version of every file.
const CONFIGMAP_LINK: &str = "..data";
const BACKUP_EXTENSIONS: [&str; 15] = [
    "bak",
    "backup",
    "old",
    "orig",
    "rej",
    "save",
    "swp",
    "swo",
    "tmp",
    "dpkg-old",
    "dpkg-new",
    "dpkg-dist",
    "rpmnew",
    "rpmsave",
    "rpmorig",
];

#[derive(Clone, Debug)]
pub(super) struct Location {
    pub path: PathBuf,
    /// Whether `config.yaml` beside a folder `config` counts too.
    pub with_namesakes: bool,
}

#[derive(Hash)]
pub(super) struct Source {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

/// Changes whenever a file is written, replaced, added or removed.
#[derive(PartialEq, Eq)]
pub(super) struct Stamp(Result<Vec<(Listed, Option<Version>)>, LoadError>);

/// A file's inode, length and time of change.
type Version = (u64, u64, i64, i64);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listed {
    shown: PathBuf,
    actual: PathBuf,
}

impl Location {
    /// In the order of their paths.
    pub fn read(&self) -> Result<Vec<Source>, LoadError> {
        let mut room = MAX_BYTES;
        let read_one = |Listed { shown, actual }| {
            let mut bytes = Vec::new();
            File::open(actual)
                .and_then(|file| file.take(room + 1).read_to_end(&mut bytes))
                .map_err(|error| unreadable(&shown, &error))?;
            room = room.checked_sub(bytes.len() as u64).ok_or_else(|| {
                let message = format!("the rule files exceed {} MiB", MAX_BYTES >> 20);
                LoadError::one(Origin::whole(&shown), message, "keep only rule files here; list values under `values`")
            })?;
            Ok(Source { path: shown, bytes })
        };
        self.list()?.into_iter().map(read_one).collect()
    }

    pub fn stamp(&self) -> Stamp {
        let stamped = |file: Listed| {
            let facts = fs::metadata(&file.actual).ok();
            (file, facts.map(|facts| (facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec())))
        };
        Stamp(self.list().map(|files| files.into_iter().map(stamped).collect()))
    }

    fn list(&self) -> Result<Vec<Listed>, LoadError> {
        let mut files = if self.with_namesakes { self.namesakes() } else { Vec::new() };
        match fs::metadata(&self.path) {
            Ok(facts) if facts.is_dir() => list_folder(&self.path, &mut files)?,
            Ok(_) => files.push(Listed { shown: self.path.clone(), actual: self.path.clone() }),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !files.is_empty() => {}
            Err(error) => return Err(unreadable(&self.path, &error)),
        }
        files.sort();
        Ok(files)
    }

    fn namesakes(&self) -> Vec<Listed> {
        let beside = self.path.parent().and_then(|parent| fs::read_dir(parent).ok());
        let stem = format!("{}.", self.path.file_name().unwrap_or_default().display());
        let is_namesake = |name: &str| name.starts_with(&stem) && !is_ignored(name);
        (beside.into_iter().flatten().flatten())
            .filter(|entry| is_namesake(&entry.file_name().to_string_lossy()) && entry.path().is_file())
            .map(|entry| Listed { shown: entry.path(), actual: entry.path() })
            .collect()
    }
}

fn list_folder(folder: &Path, files: &mut Vec<Listed>) -> Result<(), LoadError> {
    // Resolved once, so that a swap cannot mix two versions.
    if let Ok(version) = folder.join(CONFIGMAP_LINK).canonicalize() {
        walk(&version, folder, files)?;
    }
    walk(folder, folder, files)
}

fn walk(root: &Path, shown_root: &Path, files: &mut Vec<Listed>) -> Result<(), LoadError> {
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
            files.push(Listed { shown, actual });
        }
        if files.len() > MAX_FILES {
            let message = format!("the folder has more than {MAX_FILES} files");
            return Err(LoadError::one(Origin::whole(shown_root), message, "name a folder that holds only rule files"));
        }
    }
    Ok(())
}

/// Hidden files, and what editors, `patch` and package managers leave behind.
pub(super) fn is_ignored(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    name.starts_with(['.', '#'])
        || name.ends_with('~')
        || BACKUP_EXTENSIONS.iter().any(|backup| backup.eq_ignore_ascii_case(extension))
}

fn unreadable(path: &Path, error: &dyn std::fmt::Display) -> LoadError {
    let hint = "rules come from --rules (RULES), else RUNTIME_ROOT/RUNTIME_SUBDIRECTORY/config, else ./config";
    LoadError::one(Origin::whole(path), format!("cannot be read: {error}"), hint)
}
