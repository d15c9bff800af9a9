from modeling.llm.answer_checking import final_answer
