//! Parquet files as Hugging Face writes them: a column of encoded images, and one of labels.

use super::names::{find_split, has_any_word};
use super::table::select_label_columns;
use crate::dataset::catalog::{Catalog, ClassOrder, ImageData, Sample};
use crate::dataset::containers::Content;
use crate::dataset::split::Split;
use crate::dataset::walk::Candidate;
use crate::error::contain_panic;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use parquet::basic::{Compression, ConvertedType, Type};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::{BoolType, ByteArrayType, DataType, Int32Type, Int64Type};
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

pub const MAGIC: &[u8] = b"PAR1";
const ROWS_PER_READ: usize = 4096;

struct Shard<'a> {
    path: &'a Path,
    reader: SerializedFileReader<Bytes>,
    image_column: usize,
    /// The original file names.
    name_column: Option<usize>,
    label_column: Option<usize>,
    class_names: Option<Vec<String>>,
}

struct Row {
    image: Option<Bytes>,
    name: Option<String>,
    label: Option<Arc<str>>,
}

/// `files` are the Parquet files below `root`, whose paths name their splits.
pub fn read(root: &Path, files: &[&Candidate]) -> Result<Catalog> {
    let mut directories = BTreeMap::new();
    for file in files {
        let split = find_split(&file.path, root);
        let other = *directories.entry(split).or_insert(&file.path);
        ensure!(
            other.parent() == file.path.parent(),
            "{} and {} are in the same split of different data sets; name the directory of one",
            other.display(),
            file.path.display()
        );
    }
    if let (Some(path), 2..) = (directories.get(&None), directories.len()) {
        bail!(
            "the name of {} has no split, as the others have. Add train, val or test to it, or move it away",
            path.display()
        );
    }
    let shards = files.iter().map(|file| guard(&file.path, || Shard::open(file))).collect::<Result<Vec<_>>>()?;
    let row_groups = shards.iter().flat_map(|shard| shard.reader.metadata().row_groups());
    let byte_count: f64 = row_groups.map(|group| group.total_byte_size() as f64).sum();
    crate::memory::check_host_memory(byte_count, "the Parquet files", "Use fewer of them")?;

    let mut catalog = Catalog::new(ClassOrder::Numeric);
    let named_shard = shards.iter().find(|shard| shard.class_names.is_some());
    for shard in &shards {
        if let Some(other) =
            named_shard.filter(|other| shard.class_names.is_some() && other.class_names != shard.class_names)
        {
            bail!("{} and {} list different classes", other.path.display(), shard.path.display());
        }
        let split = find_split(shard.path, root).unwrap_or(Split::Train);
        let read_group = |index| guard(shard.path, || shard.read_row_group(&*shard.reader.get_row_group(index)?));
        let groups: Vec<_> =
            (0..shard.reader.num_row_groups()).into_par_iter().map(read_group).collect::<Result<_>>()?;
        for (index, Row { image, name, label }) in groups.into_iter().flatten().enumerate() {
            let mut path = shard.path.as_os_str().to_owned();
            path.push(format!("#{index}"));
            path.push(name.map(|name| format!(" {name}")).unwrap_or_default());
            let content =
                image.map_or_else(|| Content::Unavailable("the row does not embed its image".into()), Content::Memory);
            let image = ImageData::File(Candidate { path: path.into(), must_be_image: true, content });
            catalog.samples.push(Sample { split, label, image });
        }
    }
    if let Some(class_names) = named_shard.and_then(|shard| shard.class_names.clone()) {
        catalog.name_classes(class_names).with_context(|| format!("cannot read {}", root.display()))?;
    }
    Ok(catalog)
}

/// Names `path` in any error or panic of `read`.
fn guard<T>(path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
    let explain = |error: anyhow::Error| match error.downcast_ref::<parquet::errors::ParquetError>() {
        Some(error) => anyhow!("it is not a complete Parquet file ({error}); get a fresh copy"),
        None => error,
    };
    contain_panic(AssertUnwindSafe(read)).map_err(explain).with_context(|| format!("cannot read {}", path.display()))
}

impl<'a> Shard<'a> {
    fn open(file: &'a Candidate) -> Result<Self> {
        let bytes = file.read_all()?;
        ensure!(!bytes.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer. Run `git lfs pull`");
        let reader = SerializedFileReader::new(bytes)?;
        for column in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
            let compression = column.compression();
            ensure!(
                matches!(
                    compression,
                    Compression::UNCOMPRESSED | Compression::SNAPPY | Compression::GZIP(_) | Compression::ZSTD(_)
                ),
                "Parquet's {compression:?} compression is not supported. Write the file with compression=\"snappy\""
            );
        }
        let metadata = reader.metadata().file_metadata();
        let entry = metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == "huggingface");
        let info: serde_json::Value = match entry.and_then(|entry| entry.value.as_ref()) {
            Some(text) => {
                serde_json::from_str(text).context("its Hugging Face metadata is damaged; get a fresh copy")?
            }
            None => serde_json::Value::Null,
        };
        let columns = metadata.schema_descr().columns();
        let get_parts = |index: usize| columns[index].path().parts();
        let get_class_names = |index: usize| {
            serde_json::from_value::<Vec<String>>(info["info"]["features"][&get_parts(index)[0]]["names"].clone()).ok()
        };
        let create_unclear_error = |role: &str| {
            let names: Vec<_> = columns.iter().map(|column| format!("`{}`", column.path().string())).collect();
            anyhow!(
                "it is unclear which column has the {role}; its columns are {}. Call them `image` and `label`",
                names.join(", ")
            )
        };
        let scalars = (0..columns.len()).filter(|&index| columns[index].max_rep_level() == 0);
        let is_text = |index: usize| columns[index].converted_type() == ConvertedType::UTF8;
        let is_binary = |&index: &usize| columns[index].physical_type() == Type::BYTE_ARRAY && !is_text(index);

        let mut image_columns: Vec<_> = scalars.clone().filter(is_binary).collect();
        if image_columns.len() > 1 {
            image_columns.retain(|&index| has_any_word(&get_parts(index)[0], &["image", "img"]));
        }
        let [image_column] = image_columns[..] else { return Err(create_unclear_error("encoded images")) };
        let name_parts = [get_parts(image_column)[0].as_str(), "path"];
        let name_column = scalars.clone().find(|&index| is_text(index) && get_parts(index) == name_parts);

        let may_have_labels = |&index: &usize| {
            let has_label_type = matches!(columns[index].physical_type(), Type::BOOLEAN | Type::INT32 | Type::INT64);
            get_parts(index).len() == 1 && (has_label_type || is_text(index)) && !get_parts(index)[0].starts_with("__")
        };
        let mut label_columns: Vec<_> =
            scalars.filter(may_have_labels).map(|index| (index, &get_parts(index)[0])).collect();
        if label_columns.iter().any(|&(index, _)| get_class_names(index).is_some()) {
            label_columns.retain(|&(index, _)| get_class_names(index).is_some());
        }
        let label_column = match select_label_columns(label_columns, |(_, name)| name)[..] {
            [] => None,
            [(index, _)] => Some(index),
            _ => return Err(create_unclear_error("labels")),
        };
        let class_names = label_column.and_then(get_class_names);
        Ok(Self { path: &file.path, reader, image_column, name_column, label_column, class_names })
    }

    fn read_row_group(&self, group: &dyn RowGroupReader) -> Result<Vec<Row>> {
        let images =
            read_column::<ByteArrayType, _>(group, self.image_column, |value| Bytes::copy_from_slice(value.data()))?;
        let read_text = |column| {
            read_column::<ByteArrayType, _>(group, column, |value| String::from_utf8_lossy(value.data()).into_owned())
        };
        let read_labels = |column: usize| match group.metadata().column(column).column_type() {
            Type::BOOLEAN => read_column::<BoolType, _>(group, column, |value| u8::from(value).to_string()),
            Type::INT32 => read_column::<Int32Type, _>(group, column, |value| value.to_string()),
            Type::INT64 => read_column::<Int64Type, _>(group, column, |value| value.to_string()),
            _ => read_text(column),
        };
        let mut names = self.name_column.map(read_text).transpose()?.unwrap_or_default().into_iter();
        let mut labels = self.label_column.map(read_labels).transpose()?.unwrap_or_default().into_iter();
        // Hugging Face gives -1 to an image whose label is withheld.
        let is_label = |label: &String| !(label.is_empty() || self.class_names.is_some() && label == "-1");
        let create_row = |image| Row {
            image,
            name: names.next().flatten(),
            label: labels.next().flatten().filter(is_label).map(Into::into),
        };
        Ok(images.into_iter().map(create_row).collect())
    }
}

/// A value for each row of `group`, or `None` where it is null.
fn read_column<T: DataType, V>(
    group: &dyn RowGroupReader,
    column: usize,
    convert: impl Fn(T::T) -> V,
) -> Result<Vec<Option<V>>> {
    let max_level = group.metadata().column(column).column_descr().max_def_level();
    let mut reader = get_typed_column_reader::<T>(group.get_column_reader(column)?);
    let mut rows = Vec::new();
    loop {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        let (row_count, ..) = reader.read_records(ROWS_PER_READ, Some(&mut levels), None, &mut values)?;
        let mut values = values.into_iter().map(&convert);
        let is_present = |row: usize| max_level == 0 || levels.get(row) == Some(&max_level);
        rows.extend((0..row_count).map(|row| is_present(row).then(|| values.next()).flatten()));
        if row_count == 0 || rows.len() as i64 > group.metadata().num_rows() {
            break;
        }
    }
    ensure!(rows.len() as i64 == group.metadata().num_rows(), "a column has the wrong row count; get a fresh copy");
    Ok(rows)
}
