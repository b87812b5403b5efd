"""The serving workload: start a web application around GPT-2, and answer one request."""

import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("/model")
model = AutoModelForCausalLM.from_pretrained("/model")
app = FastAPI()


@app.get("/complete")
def complete(text: str) -> str:
    with torch.no_grad():
        logits = model(**tokenizer(text, return_tensors="pt")).logits
    return str(tokenizer.decode(logits[0, -1].argmax()))


answer = TestClient(app).get("/complete", params={"text": "1, 2, 3, 4,"}).json()
assert answer == " 5", answer
print("answered a request")
