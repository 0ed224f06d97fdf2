"""Two epochs of six batches, and the same resumed from the middle of the first."""

import record
import torch
import transformers as hf


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"input_ids": torch.randint(20, (6,)), "label": index % 2}


def train(checkpoint=None):
    hf.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model = hf.BertForSequenceClassification(config)
    arguments = hf.TrainingArguments(
        "checkpoints",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        dataloader_num_workers=2,
        use_cpu=True,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
    )
    hf.Trainer(model, arguments, train_dataset=Texts()).train(checkpoint)
    return record.digest(model.parameters())


if __name__ == "__main__":
    record.save(whole=train(), resumed=train("checkpoints/checkpoint-4"))
