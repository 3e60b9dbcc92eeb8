"""Wordings that carry no fact: requests, introductions, connectives and disclaimers."""

SUMMARY_REQUESTS = [
    "Summarize this.",
    "Give me the key points.",
    "What do I need to know?",
    "Write a short summary of the text.",
    "tl;dr please",
    "Can you recap the main details?",
    "What are the main takeaways?",
    "Explain this in plain language.",
]
TOPIC_QUESTIONS = [
    "What does it say about {}?",
    "Tell me about {}.",
    "Can you check {} for me?",
    "I have a question about {}. What are the details?",
    "{}?",
    "need info on {}",
    "What should I know about {}?",
    "Could you look up {}?",
]
QUESTION_FRAMES = ["{}"] * 12 + [
    "Hi! {}",
    "Quick question: {}",
    "{} Thanks.",
    "Answer from the context. {}",
    "{} Please be brief.",
    "Sorry, one more thing. {}",
]
INTRODUCTIONS = [
    "Here is what I found:",
    "Sure!",
    "Thanks for asking.",
    "Good question.",
    "Here's a quick rundown:",
    "I checked that for you.",
    "Happy to help.",
    "Of course.",
    "Thanks for reaching out!",
    "Here are the details:",
]
CLOSINGS = [
    "Let me know if you need anything else.",
    "Hope that helps!",
    "Is there anything else I can help with?",
    "Feel free to ask if anything is unclear.",
    "Would you like more detail?",
    "Have a great day!",
]
ATTRIBUTIONS = [
    "According to the {}, ",
    "Based on the {}, ",
    "The {} says that ",
    "The {} shows that ",
    "From what I can see, ",
    "It looks like ",
    "Per the {}, ",
    "In short, ",
]
CONNECTIVES = [
    "Also, ",
    "In addition, ",
    "Note that ",
    "Keep in mind that ",
    "Additionally, ",
    "And ",
    "Plus, ",
]
CONJUNCTIONS = [", and ", "; ", ", and ", " — and "]
SOURCE_NOUNS = {
    "policy": ["policy", "document", "page", "documentation", "information provided"],
    "prose": ["passage", "text", "article", "context", "source"],
    "report": ["report", "article", "text", "document"],
    "email": ["email", "message"],
    "chat": ["transcript", "conversation"],
    "log": ["log", "output"],
    "record": ["record", "result", "data", "lookup"],
}
DISCLAIMERS = [
    "The {source} does not mention {topic}",
    "The {source} doesn't say anything about {topic}",
    "I couldn't find any information on {topic}",
    "There is nothing in the {source} about {topic}",
    "No details on {topic} are given",
    "I don't see {topic} covered in the {source}",
    "Unfortunately, the {source} is silent on {topic}",
    "The {source} does not specify {topic}",
]
DISCLAIMER_JOINERS = [", but ", ". However, ", ", though ", ". It does say that ", ". I can tell you that "]
BARE_REPLIES = ["{}.", "{}.", "{}.", "{}", "The answer is {}.", "Short answer: {}."]
GREETINGS = [
    ("Hi", "Hello! How can I help you today?"),
    ("I have a couple of questions.", "Sure, go ahead."),
    ("Are you able to look something up for me?", "Yes, what would you like to know?"),
]
